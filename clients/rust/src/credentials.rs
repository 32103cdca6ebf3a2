//! Putting credentials on tonic's requests, by the system's clock.

use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use ring::rand::{SecureRandom, SystemRandom};
use tonic::metadata::AsciiMetadataValue;
use tonic::service::Interceptor;
use tonic::{Request, Status};

use crate::{Call, Key, make_token, sign_call};

const TOKEN_SECONDS: u64 = 600;
/// Early, so that the rest of a token's life is left for a worker whose clock is ahead.
const RENEW_SECONDS: u64 = 60;

pub fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}

/// An interceptor that gives every call a token for the key's scopes, and renews it. Clones share the token.
#[derive(Clone)]
pub struct Tokens {
    key: Arc<Key>,
    /// When the token was made, and the token.
    current: Arc<Mutex<Option<(u64, AsciiMetadataValue)>>>,
}

impl Tokens {
    pub fn new(key: Key) -> Self {
        Self { key: Arc::new(key), current: Arc::default() }
    }

    fn at(&self, now: u64) -> AsciiMetadataValue {
        let mut current = self.current.lock().unwrap();
        current.take_if(|(made, _)| now.abs_diff(*made) >= RENEW_SECONDS);
        current.get_or_insert_with(|| (now, secret(make_token(&self.key, now + TOKEN_SECONDS)))).1.clone()
    }
}

impl Interceptor for Tokens {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        // A signed call keeps its own header, so that one client can send both kinds.
        if !request.metadata().contains_key("authorization") {
            request.metadata_mut().insert("authorization", self.at(unix_time()));
        }
        Ok(request)
    }
}

/// A request that is good once, on one worker, for the method at this path. Admin methods take nothing else.
pub fn signed_request<M: prost::Message>(key: &Key, instance_id: &str, method: &str, message: M) -> Request<M> {
    let mut nonce = [0; 16];
    SystemRandom::new().fill(&mut nonce).expect("the system has a source of randomness");
    let header = sign_call(key, Call { instance_id, method, body: &message.encode_to_vec(), time: unix_time(), nonce });
    let mut request = Request::new(message);
    request.metadata_mut().insert("authorization", secret(header));
    request
}

/// Marked so that `Debug` does not show it.
fn secret(header: String) -> AsciiMetadataValue {
    let mut value = AsciiMetadataValue::try_from(header).expect("a header is ASCII");
    value.set_sensitive(true);
    value
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Scope, Verifier};

    #[test]
    fn a_token_is_reused_then_renewed_long_before_it_expires() {
        let key: Key = format!("tailrace-key-v1:{}:stats:{}", "a".repeat(16), "b".repeat(64)).parse().unwrap();
        let (verifier, tokens) = (Verifier::new(&key), Tokens::new(key));
        assert_eq!(tokens.at(1000), tokens.clone().at(1030));
        for now in (1000..5000).step_by(7) {
            verifier.verify(tokens.at(now).to_str().ok(), Scope::Stats, now + 500).unwrap();
        }
    }
}
