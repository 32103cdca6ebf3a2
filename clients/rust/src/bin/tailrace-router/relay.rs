//! Forwards calls to workers. Requests and replies pass through as bytes, unchanged.
//!
//! The call to the worker is owned by the future or stream that serves the caller. When the caller cancels, tonic
//! drops that, which cancels the call to the worker.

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
use crate::raw::RawCodec;
use crate::worker::{Worker, root_cause};

pub const GENERATE: &str = "/tailrace.v1.Inference/Generate";
pub const TOKENIZE: &str = "/tailrace.v1.Inference/Tokenize";
pub const DETOKENIZE: &str = "/tailrace.v1.Inference/Detokenize";
pub const GET_VOCABULARY: &str = "/tailrace.v1.Inference/GetVocabulary";
const WORKER_HEADER: &str = "tailrace-worker";
const REFUSAL_TRAILER: &str = "tailrace-refusal";
/// A text within the worker's request limit of 4 MiB can have token ids that take more than that.
const MAX_UNARY_REPLY_BYTES: usize = 32 << 20;

pub async fn generate(pool: Arc<Pool>, body: Bytes) -> Result<Response<BoxStream<Bytes>>, Status> {
    let prompt = match pool.policy {
        Policy::Prefix => read_prompt(&pool, &body).await,
        Policy::RoundRobin => Prompt::default(),
    };
    let mut attempts = Attempts::default();
    while let Some(mut placement) = pool.place(&prompt, &attempts.tried) {
        match open_stream(&placement.worker, body.clone()).await {
            Err(status) => attempts.record_failure(&placement.worker, status)?,
            Ok((first, rest)) => {
                placement.accepted = true;
                let worker = placement.worker.clone();
                let rest = rest.map(move |reply| {
                    // Naming the whole placement moves all of it into the closure, and not only its `worker` field.
                    // The request then counts as load until the stream is dropped.
                    let placement = &placement;
                    reply.map_err(|status| status_for_caller(&placement.worker, status))
                });
                return Ok(served_by(&worker, Box::pin(tokio_stream::iter(first.map(Ok)).chain(rest))));
            }
        }
    }
    Err(attempts.into_last_error())
}

pub async fn tokenize(pool: Arc<Pool>, body: Bytes) -> Result<Response<Bytes>, Status> {
    ask_any_worker(pool, TOKENIZE, body).await
}

pub async fn detokenize(pool: Arc<Pool>, body: Bytes) -> Result<Response<Bytes>, Status> {
    ask_any_worker(pool, DETOKENIZE, body).await
}

pub async fn get_vocabulary(pool: Arc<Pool>, body: Bytes) -> Result<Response<Bytes>, Status> {
    ask_any_worker(pool, GET_VOCABULARY, body).await
}

/// Forwards a unary call that every worker answers alike, since all have the same tokenizer.
async fn ask_any_worker(pool: Arc<Pool>, path: &'static str, body: Bytes) -> Result<Response<Bytes>, Status> {
    let mut attempts = Attempts::default();
    while let Some(worker) = pool.least_loaded(&attempts.tried) {
        let call = async {
            let mut client = worker.client().await?.max_decoding_message_size(MAX_UNARY_REPLY_BYTES);
            client.unary(Request::new(body.clone()), PathAndQuery::from_static(path), RawCodec).await
        };
        match call.await {
            Ok(reply) => return Ok(served_by(&worker, reply.into_inner())),
            Err(status) => attempts.record_failure(&worker, status)?,
        }
    }
    Err(attempts.into_last_error())
}

/// Adds the trailer that a worker puts on its own refusals, by which a client tells them from a broken connection.
pub fn refusal(mut status: Status) -> Status {
    status.metadata_mut().insert(REFUSAL_TRAILER, MetadataValue::from_static("1"));
    status
}

/// Finds a Generate request's prompt, and asks a worker to tokenize it if necessary. If decoding or tokenizing fails,
/// the prompt is empty. The request still goes to a worker, so that the caller gets the worker's answer.
async fn read_prompt(pool: &Arc<Pool>, body: &[u8]) -> Prompt {
    let mut request = GenerateRequest::decode(body).unwrap_or_default();
    if !request.images.is_empty() {
        // An image's tokens and digest are known only once a worker has processed it.
        return Prompt::default();
    }
    let tokens = match Input::take(&mut request) {
        Input::Tokens(tokens) => tokens,
        Input::Text(text) => {
            let reply = tokenize(pool.clone(), text.encode_to_vec().into()).await.ok();
            reply.and_then(|reply| TokenizeResponse::decode(reply.into_inner()).ok()).unwrap_or_default().token_ids
        }
    };
    Prompt::new(tokens, request)
}

/// Calls Generate, and returns the first reply and the rest of the stream. It waits for that reply because a refusal
/// can come after the headers, and until a reply has been passed on, another worker can still be tried.
async fn open_stream(worker: &Worker, body: Bytes) -> Result<(Option<Bytes>, Streaming<Bytes>), Status> {
    let path = PathAndQuery::from_static(GENERATE);
    let mut stream = worker.client().await?.server_streaming(Request::new(body), path, RawCodec).await?.into_inner();
    Ok((stream.message().await?, stream))
}

/// Wraps a reply, with the header that names the worker that served it.
fn served_by<T>(worker: &Worker, message: T) -> Response<T> {
    let mut response = Response::new(message);
    response.metadata_mut().insert(WORKER_HEADER, worker.address_header.clone());
    response
}

/// Turns the error of a call to `worker` into the status that the router's caller gets.
fn status_for_caller(worker: &Worker, status: Status) -> Status {
    // A status has a source only if tonic made it, and not the worker. Tonic reports a broken connection under
    // several codes, so the code alone would not tell.
    let mut passed = if status.source().is_some() {
        Status::unavailable(format!("the connection to worker {} failed: {}", worker.address, root_cause(&status)))
    } else if status.code() == Code::Unauthenticated {
        // It is the router's token that was refused. The caller's was valid, and a new one would not help.
        Status::unavailable(format!("worker {} refused the router's token: {}", worker.address, status.message()))
    } else if status.metadata().contains_key(REFUSAL_TRAILER) {
        refusal(Status::new(status.code(), status.message()))
    } else {
        Status::new(status.code(), status.message())
    };
    passed.metadata_mut().insert(WORKER_HEADER, worker.address_header.clone());
    passed
}

/// The workers that have failed one call so far. Each worker is tried at most once.
#[derive(Default)]
struct Attempts {
    tried: Vec<Arc<Worker>>,
    last_error: Option<Status>,
}

impl Attempts {
    /// Returns `Ok` if the call may be retried on another worker, and otherwise the error that ends it.
    fn record_failure(&mut self, worker: &Arc<Worker>, status: Status) -> Result<(), Status> {
        let status = status_for_caller(worker, status);
        if status.code() != Code::Unavailable {
            return Err(status);
        }
        self.tried.push(worker.clone());
        self.last_error = Some(status);
        Ok(())
    }

    fn into_last_error(self) -> Status {
        self.last_error.unwrap_or_else(|| refusal(Status::unavailable("no worker is ready")))
    }
}
