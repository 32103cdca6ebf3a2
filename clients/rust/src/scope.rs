use std::fmt;
use std::str::FromStr;

use crate::Error;

/// A group of methods that a credential may call.
///
/// The variants are in alphabetical order. Key files and signatures rely on that.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Scope {
    /// Loads models, which can run code; resets the cache; stops the worker.
    Admin,
    /// Reads KV events, which show prompt tokens.
    Events,
    /// Runs and tokenizes prompts.
    Generate,
    /// Reads iteration stats.
    Stats,
}

impl Scope {
    pub const ALL: [Self; 4] = [Self::Admin, Self::Events, Self::Generate, Self::Stats];

    pub fn name(self) -> &'static str {
        match self {
            Self::Admin => "admin",
            Self::Events => "events",
            Self::Generate => "generate",
            Self::Stats => "stats",
        }
    }
}

/// A non-empty set of scopes, such as `Scope::Events | Scope::Stats`. As text, that one is `events+stats`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Scopes(u8);

impl Scopes {
    pub fn contains(self, scope: Scope) -> bool {
        self.0 & Self::from(scope).0 != 0
    }

    pub fn iter(self) -> impl Iterator<Item = Scope> {
        Scope::ALL.into_iter().filter(move |&scope| self.contains(scope))
    }

    /// Every non-empty subset of these scopes, including the whole set.
    pub(crate) fn subsets(self) -> impl Iterator<Item = Self> {
        (1..=self.0).filter(move |bits| bits & !self.0 == 0).map(Self)
    }
}

impl From<Scope> for Scopes {
    fn from(scope: Scope) -> Self {
        Self(1 << scope as u8)
    }
}

impl std::ops::BitOr<Scope> for Scopes {
    type Output = Self;

    fn bitor(self, scope: Scope) -> Self {
        Self(self.0 | Self::from(scope).0)
    }
}

impl std::ops::BitOr for Scope {
    type Output = Scopes;

    fn bitor(self, other: Self) -> Scopes {
        Scopes::from(self) | other
    }
}

impl fmt::Display for Scopes {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.iter().map(Scope::name).collect::<Vec<_>>().join("+"))
    }
}

impl FromStr for Scopes {
    type Err = Error;

    /// Takes names in any order, joined by commas or plus signs.
    fn from_str(text: &str) -> Result<Self, Error> {
        text.split([',', '+']).try_fold(Self(0), |scopes, name| {
            let scope = Scope::ALL.into_iter().find(|scope| scope.name() == name.trim());
            let unknown = || Error::Key("unknown scope; the scopes are admin, events, generate and stats".into());
            Ok(scopes | scope.ok_or_else(unknown)?)
        })
    }
}
