//! The routing rule.

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Policy {
    /// The longest cached prefix, weighed against load
    Prefix,
    /// Each live worker in turn
    RoundRobin,
}

/// What the policy knows about one live worker when it places a request.
#[derive(Clone, Copy)]
pub struct Candidate {
    /// How many of the prompt's leading tokens the worker has cached, or soon will.
    pub cached_tokens: usize,
    /// The router's requests in flight on the worker, plus other clients' sequences.
    pub load: usize,
    /// The number of the last request that the router sent to the worker; 0 if there was none.
    pub last_request_number: u64,
}

impl Policy {
    /// A sort key: the candidate with the lowest gets the request. The last tie-break favours the worker that has
    /// waited longest for one, which spreads new prefixes out. Round-robin uses only that tie-break.
    pub fn rank(self, candidate: Candidate, load_cost: u32) -> impl Ord {
        let (cost, load) = match self {
            Self::Prefix => {
                (candidate.load as i64 * i64::from(load_cost) - candidate.cached_tokens as i64, candidate.load)
            }
            Self::RoundRobin => (0, 0),
        };
        (cost, load, candidate.last_request_number)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn winner(policy: Policy, candidates: [(usize, usize, u64); 2]) -> usize {
        let candidates = candidates.map(|(cached_tokens, load, last_request_number)| Candidate {
            cached_tokens,
            load,
            last_request_number,
        });
        (0..2).min_by_key(|&index| policy.rank(candidates[index], 32)).unwrap()
    }

    #[test]
    fn a_prefix_wins_until_load_outweighs_it() {
        assert_eq!(winner(Policy::Prefix, [(0, 0, 1), (128, 3, 2)]), 1);
        assert_eq!(winner(Policy::Prefix, [(128, 4, 1), (0, 0, 2)]), 1);
        assert_eq!(winner(Policy::Prefix, [(64, 1, 2), (64, 1, 1)]), 1);
    }

    #[test]
    fn round_robin_sees_only_turns() {
        assert_eq!(winner(Policy::RoundRobin, [(128, 0, 2), (0, 9, 1)]), 1);
    }
}
