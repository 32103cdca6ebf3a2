//! Connections to workers. Timeouts and keepalive pings end a wait even if the worker is frozen or unreachable.

use std::time::Duration;

use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint};
use tonic::{Status, Streaming};

use crate::Error;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const PING_INTERVAL: Duration = Duration::from_secs(5);
const PING_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a Watch stream may stay silent beyond its interval: three of the worker's 10 s heartbeats.
const MAX_SILENCE: Duration = Duration::from_secs(30);
/// HTTP/2 flow-control windows. All streams share the connection's window, so it is far larger than one stream's:
/// otherwise a few unread streams would use it up and stall the rest.
const STREAM_WINDOW: u32 = 1 << 20;
const CONNECTION_WINDOW: u32 = i32::MAX as u32;

/// Whether to use TLS, and which certificates to trust. The worker's certificate must name the host that is dialled.
#[derive(Debug, Clone)]
pub enum Tls {
    /// Plaintext.
    Off,
    /// TLS, trusting the system's certificate authorities.
    System,
    /// TLS, trusting only these PEM certificates.
    Authorities(Vec<u8>),
}

/// Returns a channel to the worker at `HOST:PORT`. It connects on the first call, and reconnects if the connection
/// breaks. This function must be called inside a tokio runtime.
pub fn channel(address: &str, tls: &Tls) -> Result<Channel, Error> {
    let malformed = || Error::Channel(format!("{address:?} is not HOST:PORT"));
    let scheme = if matches!(tls, Tls::Off) { "http" } else { "https" };
    let endpoint = Endpoint::from_shared(format!("{scheme}://{address}")).map_err(|_| malformed())?;
    let host = match (endpoint.uri().host(), endpoint.uri().port()) {
        (Some(host), Some(port)) if !host.is_empty() && address == format!("{host}:{port}") => host,
        _ => return Err(malformed()),
    };
    let config = ClientTlsConfig::new().domain_name(host.trim_matches(['[', ']'])).timeout(CONNECT_TIMEOUT);
    let endpoint = match tls {
        Tls::Off => Ok(endpoint),
        Tls::System => endpoint.tls_config(config.with_native_roots()),
        Tls::Authorities(pem) => endpoint.tls_config(config.ca_certificate(Certificate::from_pem(pem))),
    };
    Ok(endpoint
        .map_err(|error| Error::Channel(format!("cannot set up TLS for {address}: {error:?}")))?
        .connect_timeout(CONNECT_TIMEOUT)
        .http2_keep_alive_interval(PING_INTERVAL)
        .keep_alive_timeout(PING_TIMEOUT)
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .connect_lazy())
}

/// Reads the next page of a `WatchStats` or `WatchKvCacheEvents` stream that was opened with this `interval`.
///
/// It fails with `UNAVAILABLE` if the stream ends, or if not even a heartbeat comes for `interval` plus 30 s.
pub async fn next_page<T>(stream: &mut Streaming<T>, interval: Duration) -> Result<T, Status> {
    match tokio::time::timeout(interval + MAX_SILENCE, stream.message()).await {
        Ok(page) => page?.ok_or_else(|| Status::unavailable("the worker ended the stream")),
        Err(_) => Err(Status::unavailable("the worker has gone silent")),
    }
}
