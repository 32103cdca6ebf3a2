//! Connections to workers. Every wait on one ends, even if the worker is stopped or cut off.

use std::time::Duration;

use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint};
use tonic::{Status, Streaming};

use crate::Error;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const PING_INTERVAL: Duration = Duration::from_secs(5);
const PING_TIMEOUT: Duration = Duration::from_secs(10);
/// Three heartbeats of an idle Watch stream.
const LONGEST_SILENCE: Duration = Duration::from_secs(30);
/// Streams share the connection's window. It is far larger than theirs, so that unread ones do not stall the rest.
const STREAM_WINDOW: u32 = 1 << 20;
const CONNECTION_WINDOW: u32 = i32::MAX as u32;

/// Whether to use TLS, and whom to trust. The certificate must name the address's host.
#[derive(Debug, Clone)]
pub enum Tls {
    Off,
    /// Trusts the system's authorities.
    System,
    /// Trusts these PEM certificates alone.
    Authorities(Vec<u8>),
}

/// A channel to `HOST:PORT`. It connects at the first call, and again after a break. Needs a tokio runtime.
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

/// The next page of a Watch stream with this interval. Its end, or silence where heartbeats are due, is UNAVAILABLE.
pub async fn next_page<T>(stream: &mut Streaming<T>, interval: Duration) -> Result<T, Status> {
    match tokio::time::timeout(interval + LONGEST_SILENCE, stream.message()).await {
        Ok(page) => page?.ok_or_else(|| Status::unavailable("the worker ended the stream")),
        Err(_) => Err(Status::unavailable("the worker has gone silent")),
    }
}
