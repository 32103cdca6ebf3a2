//! Makes and checks the `authorization` header. The caller supplies the time, in Unix seconds.

use std::collections::HashMap;

use ring::{digest, hmac};
use tonic::Status;

use crate::key::from_hex;
use crate::{Key, Scope, Scopes};

/// Returns an `authorization` header that grants the key's scopes until `expiry`, in Unix seconds.
pub fn make_token(key: &Key, expiry: u64) -> String {
    let claims = format!("tr1.token.{}.{}.{expiry}", key.id(), key.scopes());
    header(key, &claims, &claims)
}

/// Describes the one RPC that a signature is valid for.
#[derive(Debug, Clone, Copy)]
pub struct Call<'a> {
    /// The worker's instance id, from `GetWorkerInfo`.
    pub instance_id: &'a str,
    /// The method's full path, such as `/tailrace.v1.Control/Shutdown`.
    pub method: &'a str,
    /// The encoded request message, exactly as it is sent.
    pub body: &'a [u8],
    /// When the call is signed, in Unix seconds. The worker accepts it within 60 s of this time.
    pub time: u64,
    /// Random bytes, new for each call. The worker refuses a replayed call.
    pub nonce: [u8; 16],
}

/// Returns an `authorization` header that is valid for this one call.
pub fn sign_call(key: &Key, call: Call<'_>) -> String {
    let claims = format!("tr1.call.{}.{}.{}.{}", key.id(), key.scopes(), call.time, hex::encode(call.nonce));
    let body = hex::encode(digest::digest(&digest::SHA256, call.body));
    header(key, &claims, &[&claims, call.instance_id, call.method, &body].join("\n"))
}

fn header(key: &Key, claims: &str, message: &str) -> String {
    format!("Bearer {claims}.{}", hex::encode(hmac::sign(&mac_key(key), message.as_bytes())))
}

fn mac_key(key: &Key) -> hmac::Key {
    hmac::Key::new(hmac::HMAC_SHA256, &key.signing_key())
}

/// Checks tokens that claim any subset of a key's scopes. It refuses signed calls: each is made for one worker
/// instance, and only that worker can check it.
pub struct Verifier {
    key_id: String,
    /// The scopes and the HMAC key for each set that a token can claim, by that set's text, such as `events+stats`.
    by_claimed_scopes: HashMap<String, (Scopes, hmac::Key)>,
}

impl Verifier {
    pub fn new(key: &Key) -> Self {
        let subsets = key.scopes().subsets().map(|scopes| key.narrow(scopes).expect("a subset of its scopes"));
        let by_claimed_scopes = subsets.map(|key| (key.scopes().to_string(), (key.scopes(), mac_key(&key)))).collect();
        Self { key_id: key.id().into(), by_claimed_scopes }
    }

    /// Checks an `authorization` header at `now`, in Unix seconds. Returns the token's scopes if it is valid and has
    /// the `needed` scope, and otherwise the status that a worker would answer with.
    pub fn verify(&self, header: Option<&str>, needed: Scope, now: u64) -> Result<Scopes, Status> {
        let refuse = |reason: &str| Status::unauthenticated(reason);
        let malformed = || refuse("malformed authorization header");
        let header = header.ok_or_else(|| refuse("no authorization header; `tailrace token` prints one"))?;
        let (claims, mac) =
            header.strip_prefix("Bearer ").and_then(|rest| rest.rsplit_once('.')).ok_or_else(malformed)?;
        let (key_id, claimed, expiry) = match claims.split('.').collect::<Vec<_>>()[..] {
            ["tr1", "token", key_id, claimed, expiry] => (key_id, claimed, expiry),
            ["tr1", "call", ..] => return Err(refuse("a signed call is for one worker; send a token here")),
            _ => return Err(malformed()),
        };
        let (Some(mac), Ok(expiry)) = (from_hex(mac), expiry.parse::<u64>()) else { return Err(malformed()) };
        if key_id != self.key_id {
            return Err(refuse("the token is from another key than this server's"));
        }
        let Some((scopes, mac_key)) = self.by_claimed_scopes.get(claimed) else {
            return Err(refuse("the token names scopes that this server's key lacks; send one with fewer"));
        };
        // `hmac::verify` compares in constant time.
        hmac::verify(mac_key, claims.as_bytes(), &mac).map_err(|_| refuse("wrong signature"))?;
        if expiry <= now {
            return Err(refuse("the token has expired"));
        }
        if !scopes.contains(needed) {
            let reason = format!("this needs the {} scope; the credential has {scopes}", needed.name());
            return Err(Status::permission_denied(reason));
        }
        if needed == Scope::Admin {
            return Err(Status::permission_denied("admin methods take a signed call, not a token"));
        }
        Ok(*scopes)
    }
}
