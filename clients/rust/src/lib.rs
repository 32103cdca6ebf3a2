//! A client for Tailrace workers: gRPC stubs, credentials, and an exact copy of the set of blocks in a worker's
//! prefix cache.
//!
//! ```no_run
//! use std::time::Duration;
//! use tailrace::{Follower, Key, Scope, Tls, Tokens};
//!
//! # async fn example() -> Result<(), tailrace::Error> {
//! let key = Key::load(None)?.narrow(Scope::Events.into())?;
//! let channel = tailrace::channel("127.0.0.1:50051", &Tls::Off)?;
//! let follower = Follower::start(channel, Tokens::new(key), Duration::from_millis(100));
//! follower.caught_up().await;
//! println!("{} tokens are cached", follower.read(|view| view.cache.cached_tokens(&[1, 2, 3], "")));
//! # Ok(())
//! # }
//! ```

mod cache;
mod channel;
mod credentials;
mod error;
mod follower;
mod key;
mod scope;
mod signing;

pub use cache::{Block, CacheCopy};
pub use channel::{Tls, channel, next_page};
pub use credentials::{Tokens, signed_request, unix_time};
pub use error::Error;
pub use follower::{Feed, Follower, View};
pub use key::Key;
pub use scope::{Scope, Scopes};
pub use signing::{Call, Verifier, make_token, sign_call};

/// Makes `cargo test` compile the README's Rust example.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

/// The messages, clients and servers of the package `tailrace.v1`.
#[allow(clippy::all)]
pub mod v1 {
    include!("generated/tailrace.v1.rs");

    /// `inference.proto` as an encoded `FileDescriptorSet`, for a server's reflection.
    pub const INFERENCE_DESCRIPTORS: &[u8] = include_bytes!("generated/inference.binpb");
}
