//! `reset_cache HOST:PORT` empties a worker's prefix cache. That is an admin method, so it needs a signed call.

use std::error::Error;

use tailrace::v1::control_client::ControlClient;
use tailrace::v1::{GetWorkerInfoRequest, ResetPrefixCacheRequest};
use tailrace::{Key, Scope, Tls, Tokens, signed_request};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let address = std::env::args().nth(1).ok_or("usage: reset_cache HOST:PORT")?;
    let key = Key::load(None)?.narrow(Scope::Admin.into())?;
    let mut control =
        ControlClient::with_interceptor(tailrace::channel(&address, &Tls::Off)?, Tokens::new(key.clone()));
    let info = control.get_worker_info(GetWorkerInfoRequest {}).await?.into_inner().info.unwrap_or_default();
    let method = "/tailrace.v1.Control/ResetPrefixCache";
    control.reset_prefix_cache(signed_request(&key, &info.instance_id, method, ResetPrefixCacheRequest {})).await?;
    Ok(())
}
