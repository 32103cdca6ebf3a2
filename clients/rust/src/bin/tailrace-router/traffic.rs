//! What the router has sent to one worker, which the worker's own logs show only later. No I/O and no clock.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use crate::prompt::Fingerprints;

/// How long an ended request's prompt is still taken to be cached: several batches of events.
const EVENT_LAG: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Traffic {
    /// The number of the last request that was sent here.
    pub last_turn: u64,
    in_flight: usize,
    /// The most that were in flight since the last stats record.
    peak: usize,
    /// The worker's running and queued sequences that are not the router's.
    others: usize,
    /// For each block, how many requests in flight or in `ended` have it.
    expected: HashMap<u64, usize>,
    ended: VecDeque<(Instant, Fingerprints)>,
}

impl Traffic {
    pub fn in_flight(&self) -> usize {
        self.in_flight
    }

    pub fn load(&self) -> usize {
        self.in_flight + self.others
    }

    /// Takes the worker's own count of sequences. That includes ours, even some that have ended since.
    pub fn report(&mut self, sequences: usize) {
        self.others = sequences.saturating_sub(self.peak);
        self.peak = self.in_flight;
    }

    pub fn begin(&mut self, turn: u64, blocks: &Fingerprints) {
        self.last_turn = turn;
        self.in_flight += 1;
        self.peak = self.peak.max(self.in_flight);
        for &block in blocks.iter() {
            *self.expected.entry(block).or_default() += 1;
        }
    }

    /// A request that the worker never accepted leaves nothing in its cache.
    pub fn end(&mut self, blocks: Fingerprints, accepted: bool, now: Instant) {
        self.in_flight -= 1;
        self.expire(now);
        if accepted {
            self.ended.push_back((now, blocks));
        } else {
            self.forget(&blocks);
        }
    }

    /// How many of these leading blocks the worker has, or soon will, through requests that were sent to it.
    pub fn expected_blocks(&mut self, blocks: &[u64], now: Instant) -> usize {
        self.expire(now);
        // A block is never expected without all those before it.
        blocks.partition_point(|block| self.expected.contains_key(block))
    }

    fn expire(&mut self, now: Instant) {
        while self.ended.front().is_some_and(|(time, _)| *time + EVENT_LAG <= now) {
            let (_, blocks) = self.ended.pop_front().expect("it has a front");
            self.forget(&blocks);
        }
    }

    fn forget(&mut self, blocks: &[u64]) {
        for block in blocks {
            let count = self.expected.get_mut(block).expect("`begin` counted it");
            *count -= 1;
            if *count == 0 {
                self.expected.remove(block);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prompt_is_expected_until_its_events_are_due() {
        let (mut traffic, start) = (Traffic::default(), Instant::now());
        let (long, short): (Fingerprints, Fingerprints) = ([1, 2, 3].into(), [1].into());
        traffic.begin(1, &long);
        traffic.begin(2, &short);
        let later = start + 100 * EVENT_LAG;
        assert_eq!(traffic.expected_blocks(&[1, 2, 9], later), 2);
        traffic.end(long, true, later);
        assert_eq!(traffic.expected_blocks(&[1, 2, 9], later + EVENT_LAG / 2), 2);
        assert_eq!(traffic.expected_blocks(&[1, 2, 9], later + EVENT_LAG), 1);
        traffic.end(short, false, later + EVENT_LAG);
        assert!(traffic.expected.is_empty() && traffic.ended.is_empty());
    }

    #[test]
    fn our_requests_count_once_and_not_after_they_end() {
        let (mut traffic, none) = (Traffic::default(), Fingerprints::default());
        traffic.begin(1, &none);
        traffic.report(4);
        assert_eq!(traffic.load(), 4);
        traffic.end(none, true, Instant::now());
        traffic.report(4);
        assert_eq!(traffic.load(), 3);
        traffic.report(4);
        assert_eq!(traffic.load(), 4);
    }
}
