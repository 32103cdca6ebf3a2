//! The routing rule.

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Policy {
    /// The longest cached prefix, weighed against load
    Prefix,
    /// Each live worker in turn
    RoundRobin,
}

/// A live worker, as it stands for one request.
#[derive(Clone, Copy)]
pub struct Offer {
    pub cached_tokens: usize,
    pub load: usize,
    pub last_turn: u64,
}

impl Policy {
    /// The lowest rank wins. Among equals that is the worker that has waited longest, so new prefixes spread out.
    pub fn rank(self, offer: Offer, load_cost: u32) -> impl Ord {
        let (cost, load) = match self {
            Self::Prefix => (offer.load as i64 * i64::from(load_cost) - offer.cached_tokens as i64, offer.load),
            Self::RoundRobin => (0, 0),
        };
        (cost, load, offer.last_turn)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn winner(policy: Policy, offers: [(usize, usize, u64); 2]) -> usize {
        let offers = offers.map(|(cached_tokens, load, last_turn)| Offer { cached_tokens, load, last_turn });
        (0..2).min_by_key(|&place| policy.rank(offers[place], 32)).unwrap()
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
