//! `tailrace.v1.Inference` behind the token check. It is not the generated server, which would decode requests.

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
use crate::raw::Raw;
use crate::relay::{self, GENERATE, TOKENIZE};

/// As much as a worker receives, so that its own message names the limit.
const MOST_REQUEST_BYTES: usize = 8 << 20;

#[derive(Clone)]
pub struct Inference {
    pub pool: Arc<Pool>,
    pub verifier: Arc<Verifier>,
}

impl Inference {
    async fn answer(self, request: http::Request<Body>) -> http::Response<Body> {
        // Before the body is read, so that a stranger's costs no memory.
        let header = request.headers().get("authorization").map(|value| value.to_str().unwrap_or_default());
        if let Err(status) = self.verifier.verify(header, Scope::Generate, unix_time()) {
            return relay::refusal(status).into_http();
        }
        let mut grpc = Grpc::new(Raw).max_decoding_message_size(MOST_REQUEST_BYTES);
        match request.uri().path() {
            GENERATE => grpc.server_streaming(Method(self.pool, relay::generate), request).await,
            TOKENIZE => grpc.unary(Method(self.pool, relay::tokenize), request).await,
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

/// One of `relay`'s functions, in the shape that tonic calls.
struct Method<F>(Arc<Pool>, fn(Arc<Pool>, Bytes) -> F);

impl<T, F: Future<Output = Result<T, Status>>> Service<Request<Bytes>> for Method<F> {
    type Response = T;
    type Error = Status;
    type Future = F;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Status>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Bytes>) -> F {
        (self.1)(self.0.clone(), request.into_inner())
    }
}
