//! The command line.

use std::fs;
use std::net::{SocketAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};

use clap::Parser;
use tailrace::Tls;
use tonic::transport::{Identity, ServerTlsConfig};

use crate::policy::Policy;

/// Serves tailrace.v1.Inference, sending each request to the worker that has most of its prompt cached.
#[derive(Parser)]
#[command(name = "tailrace-router", version)]
pub struct Options {
    /// The address of a worker. Repeat the flag for each; all must run the same model
    #[arg(long = "worker", value_name = "HOST:PORT", required = true, num_args = 1..)]
    pub workers: Vec<String>,
    /// Where to listen. Port 0 takes a free one
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:50050")]
    listen: String,
    /// A key with the events, generate and stats scopes [default: $TAILRACE_KEY_FILE, else the user's own]
    #[arg(long, value_name = "FILE")]
    pub key_file: Option<PathBuf>,
    /// How to choose a worker
    #[arg(long, value_enum, default_value = "prefix")]
    pub policy: Policy,
    /// How many cached tokens make up for one more request on a worker
    #[arg(long, value_name = "TOKENS", default_value_t = 32)]
    pub load_cost: u32,
    /// A PEM certificate chain, to serve TLS
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The PEM private key of that certificate
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Allow plaintext on addresses other than loopback
    #[arg(long)]
    trusted_network: bool,
    /// Reach workers by TLS, trusting the system's authorities
    #[arg(long)]
    worker_tls: bool,
    /// Reach workers by TLS, trusting the certificates in this file
    #[arg(long, value_name = "FILE")]
    worker_tls_ca: Option<PathBuf>,
    /// Seconds that running requests get after SIGTERM
    #[arg(long, value_name = "SECONDS", default_value_t = 25)]
    pub drain_timeout: u32,
}

impl Options {
    /// Resolves `--listen`, and refuses plaintext beyond loopback without `--trusted-network`. The name is resolved
    /// only once, so the address that is checked is the one that is bound.
    pub fn listen_address(&self) -> Result<SocketAddr, String> {
        let listen = &self.listen;
        let default_host = if listen.starts_with(':') { "0.0.0.0" } else { "" };
        // If the name has both kinds of address, IPv4 is preferred.
        let address = (format!("{default_host}{listen}").to_socket_addrs().ok())
            .and_then(|addresses| addresses.min_by_key(SocketAddr::is_ipv6))
            .ok_or_else(|| format!("{listen:?} is not HOST:PORT"))?;
        if !(address.ip().is_loopback() || self.tls_cert.is_some() || self.trusted_network) {
            return Err(format!("{listen} is not loopback: give --tls-cert and --tls-key, or --trusted-network"));
        }
        Ok(address)
    }

    pub fn server_tls(&self) -> Result<Option<ServerTlsConfig>, String> {
        let (Some(cert), Some(key)) = (&self.tls_cert, &self.tls_key) else { return Ok(None) };
        Ok(Some(ServerTlsConfig::new().identity(Identity::from_pem(read(cert)?, read(key)?))))
    }

    pub fn worker_tls(&self) -> Result<Tls, String> {
        Ok(match &self.worker_tls_ca {
            Some(path) => Tls::Authorities(read(path)?),
            None if self.worker_tls => Tls::System,
            None => Tls::Off,
        })
    }
}

fn read(path: &Path) -> Result<Vec<u8>, String> {
    fs::read(path).map_err(|error| format!("cannot read {}: {error}", path.display()))
}
