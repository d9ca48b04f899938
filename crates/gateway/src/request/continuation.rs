//! The call for the rest of a reply whose stream broke.

use std::sync::Arc;

use bytes::Bytes;
use tailwise_prompt::Prompt;
use tailwise_protocol::{RequestView, Seam, Transcript, is_translatable};

use super::{Call, Parser};
use crate::tenants::Caller;

impl Parser {
    /// The stream of `call` broke after `transcript`, which has so many `tokens` unless the model's
    /// tokenizer knows better. The error says why it cannot be continued.
    pub async fn continuation(
        &self,
        caller: &Caller,
        call: &Call,
        transcript: Arc<Transcript>,
        tokens: u32,
    ) -> Result<Call, &'static str> {
        let (owner, call) = (caller.clone(), call.clone());
        let work = move || continued(&owner, call, &transcript, tokens);
        self.on_thread(caller, work).await.unwrap_or(Err(UNREADABLE))
    }
}

impl Call {
    /// Whether a continuation could be made, if its stream were broken off after `transcript`.
    pub fn can_continue(&self, caller: &Caller, transcript: &Transcript) -> bool {
        if is_translatable(self.endpoint) {
            let chat = self.as_chat(caller, None);
            return chat
                .is_ok_and(|it| it.call.is_resumable && it.call.can_continue(caller, transcript));
        }
        self.rewrite.continued(&self.body, &self.route.parameters, transcript, 0).is_ok()
    }
}

const UNREADABLE: &str = "its continuation could not be read";

/// The longer prompt is counted and hashed as any other, so that it is routed by its real size.
fn continued(
    caller: &Caller,
    call: Call,
    transcript: &Transcript,
    tokens: u32,
) -> Result<Call, &'static str> {
    let route = call.route.clone();
    let tokenizer = route.tokenizer.get().map(|tokenizer| &**tokenizer);
    let counted = tokenizer.and_then(|tokenizer| tokenizer.count(&transcript.text()));
    let tokens = counted.map_or(tokens, |tokens| tokens as u32);
    let pieces = call.rewrite.continued(&call.body, &route.parameters, transcript, tokens)?;
    let body = Bytes::from(pieces.concat());
    let mut view = RequestView::scan(call.endpoint, &body).map_err(|_| UNREADABLE)?;
    caller.confine(&mut view).map_err(|_| UNREADABLE)?;
    // It takes the place of the body and the transcript, which had room.
    let mut charge = call.charge.another();
    charge.count(body.len());
    Ok(Call {
        prompt: Prompt::measure(&view, tokenizer).into(),
        rewrite: view.rewrite,
        seam: Some(Seam::after(call.seam.as_deref(), transcript, tokens).into()),
        body_bytes: body.len(),
        body: body.clone(),
        charge: charge.into(),
        ..call
    })
}
