//! Adds tokens and signatures to tonic requests. Unlike `signing`, this module reads the system's clock.

use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use ring::rand::{SecureRandom, SystemRandom};
use tonic::metadata::AsciiMetadataValue;
use tonic::service::Interceptor;
use tonic::{Request, Status};

use crate::{Call, Key, make_token, sign_call};

const TOKEN_LIFETIME_SECONDS: u64 = 600;
/// A token is replaced long before it expires, so that a worker whose clock is ahead still accepts it.
const RENEW_AFTER_SECONDS: u64 = 60;

/// The system's time, in Unix seconds.
pub fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}

/// An interceptor that gives every call a token for the key's scopes, and renews it. Clones share the token.
#[derive(Clone)]
pub struct Tokens {
    key: Arc<Key>,
    /// The Unix time at which the current token was made, and the token. `None` before the first call.
    current: Arc<Mutex<Option<(u64, AsciiMetadataValue)>>>,
}

impl Tokens {
    pub fn new(key: Key) -> Self {
        Self { key: Arc::new(key), current: Arc::default() }
    }

    fn token_at(&self, now: u64) -> AsciiMetadataValue {
        let mut current = self.current.lock().unwrap();
        match &*current {
            // `abs_diff`, because the clock may have been set back.
            Some((made, token)) if now.abs_diff(*made) < RENEW_AFTER_SECONDS => token.clone(),
            _ => {
                let token = sensitive_header(make_token(&self.key, now + TOKEN_LIFETIME_SECONDS));
                *current = Some((now, token.clone()));
                token
            }
        }
    }
}

impl Interceptor for Tokens {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        // A request from `signed_request` keeps its own header, so one client can send both signed calls and tokens.
        if !request.metadata().contains_key("authorization") {
            request.metadata_mut().insert("authorization", self.token_at(unix_time()));
        }
        Ok(request)
    }
}

/// Wraps `message` in a signed call, which admin methods need: a token cannot call them.
///
/// The request is valid once, within a minute, on the worker whose `GetWorkerInfo` gave `instance_id`. `method` is
/// the full path, such as `/tailrace.v1.Control/Shutdown`.
pub fn signed_request<M: prost::Message>(key: &Key, instance_id: &str, method: &str, message: M) -> Request<M> {
    let mut nonce = [0; 16];
    SystemRandom::new().fill(&mut nonce).expect("the system has a source of randomness");
    let header = sign_call(key, Call { instance_id, method, body: &message.encode_to_vec(), time: unix_time(), nonce });
    let mut request = Request::new(message);
    request.metadata_mut().insert("authorization", sensitive_header(header));
    request
}

/// Converts a header to a metadata value that is marked as sensitive, so that `Debug` does not show it.
fn sensitive_header(header: String) -> AsciiMetadataValue {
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
        assert_eq!(tokens.token_at(1000), tokens.clone().token_at(1030));
        for now in (1000..5000).step_by(7) {
            verifier.verify(tokens.token_at(now).to_str().ok(), Scope::Stats, now + 500).unwrap();
        }
    }
}
