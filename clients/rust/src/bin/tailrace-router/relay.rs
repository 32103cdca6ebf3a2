//! Passing calls on to workers. Requests and replies go through as the bytes that they came as.
//!
//! A call to a worker belongs to the caller's own future or stream, so cancelling that cancels it.

use std::error::Error;
use std::sync::Arc;

use prost::Message;
use prost::bytes::Bytes;
use tailrace::v1::{GenerateRequest, TokenizeResponse};
use tokio_stream::StreamExt;
use tonic::codegen::BoxStream;
use tonic::codegen::http::uri::PathAndQuery;
use tonic::metadata::MetadataValue;
use tonic::{Code, Request, Response, Status, Streaming};

use crate::policy::Policy;
use crate::pool::Pool;
use crate::prompt::{Input, Prompt};
use crate::raw::Raw;
use crate::worker::{Worker, explain};

pub const GENERATE: &str = "/tailrace.v1.Inference/Generate";
pub const TOKENIZE: &str = "/tailrace.v1.Inference/Tokenize";
const WORKER_HEADER: &str = "tailrace-worker";
const REFUSAL_TRAILER: &str = "tailrace-refusal";
/// A request within the worker's limit of 4 MiB can make token ids that take more.
const MOST_TOKENIZE_BYTES: usize = 32 << 20;

pub async fn generate(pool: Arc<Pool>, body: Bytes) -> Result<Response<BoxStream<Bytes>>, Status> {
    let prompt = match pool.policy {
        Policy::Prefix => read_prompt(&pool, &body).await,
        Policy::RoundRobin => Prompt::default(),
    };
    let mut attempts = Attempts::default();
    while let Some(mut lease) = pool.lease(&prompt, &attempts.tried) {
        match open_stream(&lease.worker, body.clone()).await {
            Err(status) => attempts.failed(&lease.worker, status)?,
            Ok((first, rest)) => {
                lease.accepted = true;
                let worker = lease.worker.clone();
                let rest = rest.map(move |reply| {
                    let lease = &lease; // The stream owns the whole lease, and so ends it.
                    reply.map_err(|status| for_caller(&lease.worker, status))
                });
                return Ok(served_by(&worker, Box::pin(tokio_stream::iter(first.map(Ok)).chain(rest))));
            }
        }
    }
    Err(attempts.give_up())
}

pub async fn tokenize(pool: Arc<Pool>, body: Bytes) -> Result<Response<Bytes>, Status> {
    let mut attempts = Attempts::default();
    while let Some(worker) = pool.least_loaded(&attempts.tried) {
        let call = async {
            let mut client = worker.client().await?.max_decoding_message_size(MOST_TOKENIZE_BYTES);
            client.unary(Request::new(body.clone()), PathAndQuery::from_static(TOKENIZE), Raw).await
        };
        match call.await {
            Ok(reply) => return Ok(served_by(&worker, reply.into_inner())),
            Err(status) => attempts.failed(&worker, status)?,
        }
    }
    Err(attempts.give_up())
}

/// Marks a status as an answer, as a worker does, to tell it from a broken connection.
pub fn refusal(mut status: Status) -> Status {
    status.metadata_mut().insert(REFUSAL_TRAILER, MetadataValue::from_static("1"));
    status
}

/// A request that cannot be read or tokenized still goes to a worker, whose answer is the one that counts.
async fn read_prompt(pool: &Arc<Pool>, body: &[u8]) -> Prompt {
    let mut request = GenerateRequest::decode(body).unwrap_or_default();
    let tokens = match Input::take(&mut request) {
        Input::Tokens(tokens) => tokens,
        Input::Text(text) => {
            let reply = tokenize(pool.clone(), text.encode_to_vec().into()).await.ok();
            reply.and_then(|reply| TokenizeResponse::decode(reply.into_inner()).ok()).unwrap_or_default().token_ids
        }
    };
    Prompt::new(tokens, request)
}

/// Waits for the first reply too: a refusal may come after the headers, and until then another worker will do.
async fn open_stream(worker: &Worker, body: Bytes) -> Result<(Option<Bytes>, Streaming<Bytes>), Status> {
    let path = PathAndQuery::from_static(GENERATE);
    let mut stream = worker.client().await?.server_streaming(Request::new(body), path, Raw).await?.into_inner();
    Ok((stream.message().await?, stream))
}

fn served_by<T>(worker: &Worker, message: T) -> Response<T> {
    let mut response = Response::new(message);
    response.metadata_mut().insert(WORKER_HEADER, worker.label.clone());
    response
}

fn for_caller(worker: &Worker, status: Status) -> Status {
    // Only tonic's own errors have a source. It reports a broken connection under several codes.
    let mut passed = if status.source().is_some() {
        Status::unavailable(format!("the connection to worker {} failed: {}", worker.address, explain(&status)))
    } else if status.code() == Code::Unauthenticated {
        // The caller's own credential was good, and a new one would not help.
        Status::unavailable(format!("worker {} refused the router's token: {}", worker.address, status.message()))
    } else if status.metadata().contains_key(REFUSAL_TRAILER) {
        refusal(Status::new(status.code(), status.message()))
    } else {
        Status::new(status.code(), status.message())
    };
    passed.metadata_mut().insert(WORKER_HEADER, worker.label.clone());
    passed
}

/// Each worker gets a request at most once.
#[derive(Default)]
struct Attempts {
    tried: Vec<Arc<Worker>>,
    last: Option<Status>,
}

impl Attempts {
    /// An error is one that ends the call.
    fn failed(&mut self, worker: &Arc<Worker>, status: Status) -> Result<(), Status> {
        let status = for_caller(worker, status);
        if status.code() != Code::Unavailable {
            return Err(status);
        }
        self.tried.push(worker.clone());
        self.last = Some(status);
        Ok(())
    }

    fn give_up(self) -> Status {
        self.last.unwrap_or_else(|| refusal(Status::unavailable("no worker is ready")))
    }
}
