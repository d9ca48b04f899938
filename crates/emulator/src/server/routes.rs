//! From a request to its reply. A client that leaves drops the future or the body, and with it
//! its handle in the engine, which stops the generation.

use std::convert::Infallible;
use std::sync::Arc;

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::request::Parts;
use http::{HeaderValue, Method, Request, Response, StatusCode};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, LengthLimitError, Limited};
use hyper::body::Incoming;
use tailwise_core::Endpoint;
use tokio::sync::Notify;

use super::{SharedState, embeddings, native, stream};
use crate::api::{Api, Completions, Messages, Responses};
use crate::call::{self, Call};
use crate::face::{Page, json_page, page};
use crate::fault::Fault;
use crate::job::Job;

const MAX_BODY_BYTES: usize = 16 << 20;

pub(super) type Body = UnsyncBoxBody<Bytes, Infallible>;

pub(super) async fn answer(
    shared: &Arc<SharedState>,
    request: Request<Incoming>,
    stream_began: &Arc<Notify>,
) -> Response<Body> {
    let reply = route(shared, request, stream_began).await;
    reply.unwrap_or_else(|fault| boxed(shared.face.refuse(fault)))
}

async fn route(
    shared: &Arc<SharedState>,
    request: Request<Incoming>,
    stream_began: &Arc<Notify>,
) -> Result<Response<Body>, Fault> {
    let (head, body) = request.into_parts();
    let path = head.uri.path();
    if head.method == Method::GET || head.method == Method::HEAD {
        return shared
            .face
            .describe(path, shared.pacer.load())
            .map(boxed)
            .ok_or(Fault::UnknownPath);
    }
    if head.method != Method::POST {
        return Err(Fault::UnknownPath);
    }
    let body = read(body).await?;
    let face = &*shared.face;
    let dialect = face.dialect();
    let (api, endpoint): (&'static dyn Api, _) = match path {
        "/v1/chat/completions" => (&Completions, Endpoint::Chat),
        "/v1/completions" => (&Completions, Endpoint::Completions),
        "/v1/messages" if dialect.messages => (&Messages, Endpoint::Chat),
        "/v1/responses" if dialect.responses => (&Responses, Endpoint::Chat),
        "/v1/messages/count_tokens" if dialect.count_tokens => {
            let count = Messages::count_tokens(face, &body);
            return Ok(boxed(count.unwrap_or_else(|fault| Messages.refuse(face, fault))));
        }
        "/v1/embeddings" => {
            let call = call::parse(&body)?;
            drop(body);
            face.serves_embeddings()?;
            return embeddings::answer(shared, &call).await.map(boxed);
        }
        _ => {
            let Some((call, reply)) = face.native_chat(path, &body)? else {
                return face.post_native(path, &body).map(boxed);
            };
            let (job, done) = native::generate(shared, &head, &call).await?;
            return Ok(boxed(json_page(StatusCode::OK, &reply(&job, &done))));
        }
    };
    let call = match api.read(face, &body) {
        Ok(call) => call,
        Err(fault) => return Ok(boxed(api.refuse(face, fault))),
    };
    drop(body);
    let reply = generate(shared, api, endpoint, &head, &call, stream_began).await;
    Ok(reply.unwrap_or_else(|fault| {
        let Some(error) = face.refuse_in_stream(path, &fault).filter(|_| call.is_stream()) else {
            return boxed(api.refuse(face, fault));
        };
        let events = api.failure(error).into_iter().zip(0..);
        let frames: String = events.map(|(event, nth)| api.frame(face, event, nth)).collect();
        boxed(page(StatusCode::OK, face.http_behaviour().stream_type, frames + api.terminator()))
    }))
}

async fn read(body: Incoming) -> Result<Bytes, Fault> {
    match Limited::new(body, MAX_BODY_BYTES).collect().await {
        Ok(body) => Ok(body.to_bytes()),
        Err(error) if error.is::<LengthLimitError>() => Err(Fault::BodyTooLarge(MAX_BODY_BYTES)),
        Err(error) => Err(Fault::unreadable(error)),
    }
}

async fn generate(
    shared: &Arc<SharedState>,
    api: &'static dyn Api,
    endpoint: Endpoint,
    head: &Parts,
    call: &Call,
    stream_began: &Arc<Notify>,
) -> Result<Response<Body>, Fault> {
    let order = shared.face.order(endpoint, head, call)?;
    let is_chat = endpoint == Endpoint::Chat;
    let rule = is_chat.then(|| shared.script.rule_for(call)).flatten();
    let (job, request) =
        Job::plan(shared.next_request_id(), call, order, rule, is_chat, shared.context)?;
    let mut handle = shared.pacer.submit(request)?;
    if !call.is_stream() {
        let done = handle.reach(job.output_tokens).await;
        return Ok(boxed(json_page(StatusCode::OK, &api.whole_reply(&*shared.face, &job, &done))));
    }
    let http_behaviour = shared.face.http_behaviour();
    if !http_behaviour.early_headers {
        handle.reach(1).await;
    }
    let body = stream::body(Arc::clone(shared), api, job, handle, Arc::clone(stream_began));
    let mut reply = Response::new(body);
    reply.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(http_behaviour.stream_type));
    Ok(reply)
}

fn boxed(page: Page) -> Response<Body> {
    page.map(|body| Full::new(body).boxed_unsync())
}
