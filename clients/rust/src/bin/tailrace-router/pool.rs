//! The workers together, and the choice among them.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use crate::policy::{Offer, Policy};
use crate::prompt::{Fingerprints, Prompt};
use crate::worker::Worker;

pub struct Pool {
    pub workers: Vec<Arc<Worker>>,
    pub policy: Policy,
    load_cost: u32,
    /// Counts requests. Held while one is placed, so that each request of a burst sees those before it.
    turn: Mutex<u64>,
}

/// A request's place on a worker. It counts as load until it is dropped.
pub struct Lease {
    pub worker: Arc<Worker>,
    pub accepted: bool,
    blocks: Fingerprints,
}

impl Pool {
    pub fn new(workers: Vec<Arc<Worker>>, policy: Policy, load_cost: u32) -> Self {
        Self { workers, policy, load_cost, turn: Mutex::new(0) }
    }

    /// The best live worker that is not among `tried`.
    pub fn lease(&self, prompt: &Prompt, tried: &[Arc<Worker>]) -> Option<Lease> {
        // The work that grows with the prompt comes before the lock.
        let mut by_block_size = HashMap::new();
        let mut candidates = Vec::new();
        for (worker, block_size) in self.live(tried) {
            let blocks = by_block_size.entry(block_size).or_insert_with(|| prompt.fingerprints(block_size)).clone();
            candidates.push((worker, block_size, blocks, worker.cached_tokens(prompt)));
        }

        let (mut turn, now) = (self.turn.lock().unwrap(), Instant::now());
        let (worker, _, blocks, _) = candidates.into_iter().min_by_key(|(worker, block_size, blocks, cached)| {
            let mut traffic = worker.traffic.lock().unwrap();
            let reusable = prompt.reusable().len().checked_div(*block_size).unwrap_or(0);
            let expected = traffic.expected_blocks(&blocks[..reusable], now) * block_size;
            let offer =
                Offer { cached_tokens: expected.max(*cached), load: traffic.load(), last_turn: traffic.last_turn };
            self.policy.rank(offer, self.load_cost)
        })?;
        *turn += 1;
        worker.traffic.lock().unwrap().begin(*turn, &blocks);
        Some(Lease { worker: worker.clone(), accepted: false, blocks })
    }

    /// For Tokenize, which takes no turn: it would put round-robin out of step.
    pub fn least_loaded(&self, tried: &[Arc<Worker>]) -> Option<Arc<Worker>> {
        self.live(tried).map(|(worker, _)| worker).min_by_key(|worker| worker.traffic.lock().unwrap().load()).cloned()
    }

    pub fn any_live(&self) -> bool {
        self.live(&[]).next().is_some()
    }

    pub fn is_idle(&self) -> bool {
        self.workers.iter().all(|worker| worker.traffic.lock().unwrap().in_flight() == 0)
    }

    fn live(&self, tried: &[Arc<Worker>]) -> impl Iterator<Item = (&Arc<Worker>, usize)> {
        let untried = self.workers.iter().filter(|worker| !tried.iter().any(|other| Arc::ptr_eq(worker, other)));
        untried.filter_map(|worker| Some((worker, worker.live()?)))
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.worker.traffic.lock().unwrap().end(self.blocks.clone(), self.accepted, Instant::now());
    }
}
