//! Serves `tailrace.v1.Inference`: checks the caller's token, and hands the call to `relay`. The generated server is
//! not used, because it would decode requests.

use std::convert::Infallible;
use std::sync::Arc;
use std::task::{Context, Poll};

use prost::bytes::Bytes;
use tailrace::v1::inference_server::SERVICE_NAME;
use tailrace::{Scope, Verifier, unix_time};
use tonic::body::Body;
use tonic::codegen::{BoxFuture, Service, http};
use tonic::server::{Grpc, NamedService};
use tonic::{Request, Status};

use crate::pool::Pool;
use crate::raw::RawCodec;
use crate::relay::{self, DETOKENIZE, GENERATE, GET_VOCABULARY, TOKENIZE};

/// The same as a worker's gRPC receive limit, which is its `max_image_bytes` and twice its `max_request_bytes`. A request
/// that is somewhat too large then reaches the worker, whose error names that limit.
const MAX_REQUEST_BYTES: usize = 72 << 20;

#[derive(Clone)]
pub struct Inference {
    pub pool: Arc<Pool>,
    pub verifier: Arc<Verifier>,
}

impl Inference {
    async fn answer(self, request: http::Request<Body>) -> http::Response<Body> {
        // The token is checked before the body is read, so that an unauthenticated caller's body costs no memory.
        let header = request.headers().get("authorization").map(|value| value.to_str().unwrap_or_default());
        if let Err(status) = self.verifier.verify(header, Scope::Generate, unix_time()) {
            return relay::refusal(status).into_http();
        }
        let mut grpc = Grpc::new(RawCodec).max_decoding_message_size(MAX_REQUEST_BYTES);
        match request.uri().path() {
            GENERATE => grpc.server_streaming(Method { pool: self.pool, handler: relay::generate }, request).await,
            TOKENIZE => grpc.unary(Method { pool: self.pool, handler: relay::tokenize }, request).await,
            DETOKENIZE => grpc.unary(Method { pool: self.pool, handler: relay::detokenize }, request).await,
            GET_VOCABULARY => grpc.unary(Method { pool: self.pool, handler: relay::get_vocabulary }, request).await,
            _ => Status::unimplemented("the router does not know this method").into_http(),
        }
    }
}

impl NamedService for Inference {
    const NAME: &'static str = SERVICE_NAME;
}

impl Service<http::Request<Body>> for Inference {
    type Response = http::Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<Self::Response, Infallible>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        let answer = self.clone().answer(request);
        Box::pin(async { Ok(answer.await) })
    }
}

/// Adapts a handler from `relay` to the `Service` trait that tonic calls.
struct Method<F> {
    pool: Arc<Pool>,
    handler: fn(Arc<Pool>, Bytes) -> F,
}

impl<T, F: Future<Output = Result<T, Status>>> Service<Request<Bytes>> for Method<F> {
    type Response = T;
    type Error = Status;
    type Future = F;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Status>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Bytes>) -> F {
        (self.handler)(self.pool.clone(), request.into_inner())
    }
}
