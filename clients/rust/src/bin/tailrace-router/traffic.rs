//! The requests that the router has sent to one worker. The worker's stats and KV events show them only after a
//! delay, so the router keeps its own account of their load and their prompts. It does no I/O and reads no clock.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use crate::prompt::Fingerprints;

/// How long an ended request's prompt is still assumed to be cached. That leaves time for several batches of KV
/// events, which then take over.
const EVENT_LAG: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Traffic {
    /// The number of the last request that was sent to this worker; 0 if there was none.
    pub last_request_number: u64,
    in_flight: usize,
    /// The highest value of `in_flight` since the last stats record.
    peak_in_flight: usize,
    /// The worker's running and queued sequences that are not the router's.
    other_sequences: usize,
    /// For each block's fingerprint, how many requests in flight or in `ended` have that block in their prompt.
    expected: HashMap<u64, usize>,
    /// The end time and blocks of each accepted request that ended within `EVENT_LAG`, oldest first.
    ended: VecDeque<(Instant, Fingerprints)>,
}

impl Traffic {
    pub fn in_flight(&self) -> usize {
        self.in_flight
    }

    pub fn load(&self) -> usize {
        self.in_flight + self.other_sequences
    }

    /// Takes the count of running and queued sequences from a stats record, and estimates other clients' share. The
    /// count includes the router's requests, even some that have ended since, so their peak is subtracted.
    pub fn record_sequences(&mut self, sequences: usize) {
        self.other_sequences = sequences.saturating_sub(self.peak_in_flight);
        self.peak_in_flight = self.in_flight;
    }

    /// Records that a request with these prompt blocks is being sent to the worker.
    pub fn begin(&mut self, request_number: u64, blocks: &Fingerprints) {
        self.last_request_number = request_number;
        self.in_flight += 1;
        self.peak_in_flight = self.peak_in_flight.max(self.in_flight);
        for &block in blocks.iter() {
            *self.expected.entry(block).or_default() += 1;
        }
    }

    /// Records that a request has ended. Its blocks stay expected for `EVENT_LAG`, unless the worker never accepted
    /// it and so has cached nothing.
    pub fn end(&mut self, blocks: Fingerprints, accepted: bool, now: Instant) {
        self.in_flight -= 1;
        self.expire(now);
        if accepted {
            self.ended.push_back((now, blocks));
        } else {
            self.forget(&blocks);
        }
    }

    /// How many of a prompt's leading `blocks` the worker has cached, or soon will, because of recent requests.
    pub fn expected_blocks(&mut self, blocks: &[u64], now: Instant) -> usize {
        self.expire(now);
        // Binary search works, because a block is expected only if all those before it are.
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
        traffic.record_sequences(4);
        assert_eq!(traffic.load(), 4);
        traffic.end(none, true, Instant::now());
        traffic.record_sequences(4);
        assert_eq!(traffic.load(), 3);
        traffic.record_sequences(4);
        assert_eq!(traffic.load(), 4);
    }
}
