//! Serves the part of `tailrace.v1.Control` that the Python SDK needs to attach: `GetWorkerInfo` and `Attach`.

use std::sync::Arc;
use std::time::Duration;

use ring::rand::{SecureRandom, SystemRandom};
use tailrace::v1::attach_response::Event;
use tailrace::v1::{self, WorkerInfo, control_server};
use tailrace::{Scope, Verifier, unix_time};
use tokio::sync::mpsc;
use tokio::time::sleep;
use tokio_stream::wrappers::ReceiverStream;
use tonic::codegen::BoxStream;
use tonic::{Request, Response, Status};

use crate::pool::Pool;
use crate::relay::refusal;

const HEARTBEAT_PERIOD: Duration = Duration::from_millis(250);

type Reply<T> = Result<Response<T>, Status>;

pub struct Control {
    pool: Arc<Pool>,
    verifier: Arc<Verifier>,
    instance_id: String,
}

impl Control {
    pub fn new(pool: Arc<Pool>, verifier: Arc<Verifier>) -> Self {
        let mut id = [0; 16];
        SystemRandom::new().fill(&mut id).expect("the system has random numbers");
        Self { pool, verifier, instance_id: hex::encode(id) }
    }

    fn authorize<T>(&self, request: &Request<T>, scope: Scope) -> Result<(), Status> {
        let header = request.metadata().get("authorization").map(|value| value.to_str().unwrap_or_default());
        self.verifier.verify(header, scope, unix_time()).map(drop).map_err(refusal)
    }

    /// A live worker's description, without what belongs to that one process.
    fn info(&self) -> Result<WorkerInfo, Status> {
        let info = self.pool.workers.iter().find_map(|worker| worker.info_if_live());
        Ok(WorkerInfo {
            instance_id: self.instance_id.clone(),
            routed_workers: self.pool.workers.len() as u32,
            address: String::new(),
            pids: Vec::new(),
            kv_events_endpoint: String::new(),
            kv_events_replay_endpoint: String::new(),
            training: None,
            ..info.ok_or_else(|| refusal(Status::unavailable("the router has no worker that is ready")))?
        })
    }
}

#[tonic::async_trait]
impl control_server::Control for Control {
    type InitWorkerStream = BoxStream<v1::InitWorkerResponse>;
    type StageWeightsStream = BoxStream<v1::StageWeightsResponse>;
    type AttachStream = ReceiverStream<Result<v1::AttachResponse, Status>>;

    async fn get_worker_info(&self, request: Request<v1::GetWorkerInfoRequest>) -> Reply<v1::GetWorkerInfoResponse> {
        // Any scope will do.
        self.authorize(&request, Scope::Stats)
            .or_else(|_| self.authorize(&request, Scope::Events))
            .or_else(|_| self.authorize(&request, Scope::Generate))?;
        Ok(Response::new(v1::GetWorkerInfoResponse { info: Some(self.info()?) }))
    }

    /// The attachment lasts while a worker is live, or is still finishing requests.
    async fn attach(&self, request: Request<v1::AttachRequest>) -> Reply<Self::AttachStream> {
        self.authorize(&request, Scope::Generate)?;
        if request.get_ref().data_path.is_some() {
            return Err(refusal(Status::failed_precondition("a router has no same-host data path")));
        }
        let attached = v1::Attached { info: Some(self.info()?), ..Default::default() };
        let (pool, (sender, receiver)) = (self.pool.clone(), mpsc::channel(1));
        tokio::spawn(async move {
            let send = |event| sender.send(Ok(v1::AttachResponse { event: Some(event) }));
            send(Event::Attached(attached)).await?;
            while pool.any_live() || !pool.is_idle() {
                send(Event::Heartbeat(v1::Heartbeat::default())).await?;
                sleep(HEARTBEAT_PERIOD).await;
            }
            send(Event::Closed("the router has no worker that is ready".into())).await
        });
        Ok(Response::new(ReceiverStream::new(receiver)))
    }

    async fn init_worker(&self, _: Request<v1::InitWorkerRequest>) -> Reply<Self::InitWorkerStream> {
        only_for_workers()
    }

    async fn abort(&self, _: Request<v1::AbortRequest>) -> Reply<v1::AbortResponse> {
        only_for_workers()
    }

    async fn shutdown(&self, _: Request<v1::ShutdownRequest>) -> Reply<v1::ShutdownResponse> {
        only_for_workers()
    }

    async fn reset_prefix_cache(&self, _: Request<v1::ResetPrefixCacheRequest>) -> Reply<v1::ResetPrefixCacheResponse> {
        only_for_workers()
    }

    async fn update_weights(&self, _: Request<v1::UpdateWeightsRequest>) -> Reply<v1::UpdateWeightsResponse> {
        only_for_workers()
    }

    async fn stage_weights(&self, _: Request<v1::StageWeightsRequest>) -> Reply<Self::StageWeightsStream> {
        only_for_workers()
    }

    async fn pause_generation(&self, _: Request<v1::PauseGenerationRequest>) -> Reply<v1::PauseGenerationResponse> {
        only_for_workers()
    }

    async fn resume_generation(&self, _: Request<v1::ResumeGenerationRequest>) -> Reply<v1::ResumeGenerationResponse> {
        only_for_workers()
    }

    async fn sleep(&self, _: Request<v1::SleepRequest>) -> Reply<v1::SleepResponse> {
        only_for_workers()
    }

    async fn wake_up(&self, _: Request<v1::WakeUpRequest>) -> Reply<v1::WakeUpResponse> {
        only_for_workers()
    }
}

fn only_for_workers<T>() -> Reply<T> {
    Err(refusal(Status::unimplemented("this is a router; call that method on a worker")))
}
