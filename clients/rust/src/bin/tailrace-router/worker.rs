//! One worker: whether it is live, what it has cached, and how busy it is.

use std::convert::Infallible;
use std::error::Error;
use std::sync::Mutex;
use std::time::Duration;

use tailrace::v1::control_client::ControlClient;
use tailrace::v1::telemetry_client::TelemetryClient;
use tailrace::v1::{GetWorkerInfoRequest, WatchStatsRequest};
use tailrace::{Feed, Follower, Tls, Tokens, View, next_page};
use tokio::sync::watch;
use tokio::time::sleep;
use tonic::Status;
use tonic::client::Grpc;
use tonic::metadata::AsciiMetadataValue;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::Channel;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;

use crate::prompt::Prompt;
use crate::traffic::Traffic;

/// Between batches of events, and of stats. Each batch takes time from the worker's engine.
const INTERVAL: Duration = Duration::from_millis(100);
const RETRY: Duration = Duration::from_millis(500);

type Authorized = InterceptedService<Channel, Tokens>;

#[derive(Clone, PartialEq)]
enum State {
    Unheard,
    Live { model: String, tokens_per_block: usize },
    PassedOver(String),
}

pub struct Worker {
    pub address: String,
    /// The address, for the header that names who served a reply.
    pub label: AsciiMetadataValue,
    pub traffic: Mutex<Traffic>,
    /// Requests have a connection of their own, so that news of the worker never queues behind logits.
    requests: Authorized,
    news: Authorized,
    follower: Follower,
    state: watch::Sender<State>,
}

impl Worker {
    pub fn new(address: &str, tls: &Tls, tokens: &Tokens) -> Result<Self, Box<dyn Error>> {
        let news = tailrace::channel(address, tls)?;
        Ok(Self {
            address: address.into(),
            label: address.parse()?,
            traffic: Mutex::default(),
            requests: InterceptedService::new(tailrace::channel(address, tls)?, tokens.clone()),
            news: InterceptedService::new(news.clone(), tokens.clone()),
            follower: Follower::start(news, tokens.clone(), INTERVAL),
            state: watch::Sender::new(State::Unheard),
        })
    }

    pub async fn client(&self) -> Result<Grpc<Authorized>, Status> {
        let mut client = Grpc::new(self.requests.clone());
        client.ready().await.map_err(|error| Status::unavailable(error.to_string()))?;
        Ok(client)
    }

    /// The worker's block size, or `None` while it is passed over.
    pub fn live(&self) -> Option<usize> {
        match *self.state.borrow() {
            State::Live { tokens_per_block, .. } => Some(tokens_per_block),
            _ => None,
        }
    }

    pub fn cached_tokens(&self, prompt: &Prompt) -> usize {
        self.follower.read(|view| match view.feed {
            Feed::Current | Feed::Behind => view.cache.cached_tokens(prompt.reusable(), &prompt.salt),
            Feed::Connecting | Feed::Broken(_) => 0,
        })
    }

    /// Returns once the worker is known to be out, or is live with its cache read.
    pub async fn heard(&self) {
        let _ = self.state.subscribe().wait_for(|state| *state != State::Unheard).await;
        if self.live().is_some() {
            self.follower.wait_until(|view| matches!(view.feed, Feed::Current | Feed::Broken(_))).await;
        }
    }

    /// Never returns. `changed` hears of each change of state.
    pub async fn watch(&self, changed: &watch::Sender<()>) {
        let health = async {
            loop {
                let Err(status) = self.read_health(changed).await;
                self.enter(State::PassedOver(explain(&status)), changed);
                sleep(RETRY).await;
            }
        };
        let stats = async {
            loop {
                // Without stats, as where the log is off, the load is what the router itself has in flight.
                let Err(_) = self.read_stats().await;
                self.traffic.lock().unwrap().report(0);
                sleep(RETRY).await;
            }
        };
        tokio::join!(health, stats, self.report_lost_events());
    }

    /// Readiness fails while the worker is empty, loading, draining or stuck.
    async fn read_health(&self, changed: &watch::Sender<()>) -> Result<Infallible, Status> {
        let request = HealthCheckRequest { service: "readiness".into() };
        let mut stream = HealthClient::new(self.news.clone()).watch(request).await?.into_inner();
        while let Some(health) = stream.message().await? {
            // Health needs no credential, so this also finds a worker that has another key.
            let reply = ControlClient::new(self.news.clone()).get_worker_info(GetWorkerInfoRequest {}).await?;
            let info = reply.into_inner().info.unwrap_or_default();
            let state = match health.status() {
                ServingStatus::Serving => {
                    State::Live { model: info.model, tokens_per_block: info.tokens_per_block as usize }
                }
                _ => State::PassedOver(format!("it is not ready ({})", info.state().as_str_name())),
            };
            self.enter(state, changed);
        }
        Err(Status::unavailable("it has stopped"))
    }

    async fn read_stats(&self) -> Result<Infallible, Status> {
        let request = WatchStatsRequest { cursor: None, interval_seconds: Some(INTERVAL.as_secs_f64()), latest: true };
        let mut stream = TelemetryClient::new(self.news.clone()).watch_stats(request).await?.into_inner();
        loop {
            if let Some(step) = next_page(&mut stream, INTERVAL).await?.stats.last() {
                let sequences = step.num_active_requests as usize + step.num_queued_requests as usize;
                self.traffic.lock().unwrap().report(sequences);
            }
        }
    }

    /// A live worker with no events loses its cache hits, and nothing else would say why.
    async fn report_lost_events(&self) {
        use tonic::Code::{DataLoss, FailedPrecondition};
        loop {
            let mut cause = String::new();
            let lost = |view: &View| match &view.feed {
                Feed::Broken(status) if matches!(status.code(), DataLoss | FailedPrecondition) => {
                    cause = status.message().into();
                    true
                }
                _ => false,
            };
            self.follower.wait_until(lost).await;
            eprintln!("{}: its cache cannot be followed: {cause}", self.address);
            self.follower.caught_up().await;
        }
    }

    fn enter(&self, state: State, changed: &watch::Sender<()>) {
        if self.state.send_replace(state.clone()) == state {
            return;
        }
        changed.send_replace(());
        match state {
            State::Live { model, .. } => eprintln!("{}: live, with {model}", self.address),
            State::PassedOver(reason) => eprintln!("{}: passed over: {reason}", self.address),
            State::Unheard => {}
        }
    }
}

/// Tonic's own message is often just "transport error"; the cause is at the end of the chain.
pub fn explain(status: &Status) -> String {
    match std::iter::successors(status.source(), |&error| error.source()).last() {
        Some(cause) => cause.to_string(),
        None => status.message().into(),
    }
}
