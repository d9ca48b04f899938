//! Ollama 0.24.0, with its one model loaded for good.

use std::sync::atomic::{AtomicU64, Ordering};

use http::StatusCode;
use http::request::Parts;
use serde_json::{Value, json};
use tailwise_core::Endpoint;

use super::{
    Face, HttpBehaviour, Identity, NativeReply, PARAMETERS, Page, WEIGHTS_BYTES, chat_prompt,
    chunk, completion, json_page, lenient_limit, page, usage, usage_chunk, usual_status, with,
};
use crate::api::Dialect;
use crate::call::{self, Call, Text, Texts};
use crate::fault::Fault;
use crate::job::{Job, Order};
use crate::model::Load;
use crate::pacer::Progress;
use crate::tokens::{self, Passage, Token};

const VERSION: &str = "0.24.0";
/// Of the emulated model, at 16 bits.
const KV_BYTES_PER_TOKEN: u64 = 57_344;
const TEMPLATE: &str = "{{ range .Messages }}{{ .Role }}: {{ .Content }}\n{{ end }}assistant:";

/// The number stands for when it was last idle, which is when Ollama puts off a model's expiry.
pub(super) struct Ollama(pub Identity, pub AtomicU64);

fn tagged(name: &str) -> String {
    if name.contains(':') { name.into() } else { format!("{name}:latest") }
}

fn details() -> Value {
    json!({
        "parent_model": "", "format": "gguf", "family": "qwen2", "families": ["qwen2"],
        "parameter_size": "7.6B", "quantization_level": "Q4_K_M",
    })
}

fn signed(reply: Value) -> Value {
    with(reply, "system_fingerprint", "fp_ollama")
}

fn native_reply(job: &Job, done: &Progress) -> Value {
    json!({
        "model": job.model,
        "message": completion(job, Value::Null)["choices"][0]["message"],
        "done": true,
        "done_reason": job.finish_reason,
        "prompt_eval_count": job.prompt_tokens,
        "prompt_eval_duration": done.prefill_time.as_nanos() as u64,
        "eval_count": job.output_tokens,
        "eval_duration": done.decode_time.as_nanos() as u64,
    })
}

fn choice_chunk(job: &Job, text: &str, finish_reason: Option<&str>) -> Value {
    let chunk = signed(chunk(job, json!({"role": "assistant", "content": text}), finish_reason));
    if job.include_usage && !job.is_chat { with(chunk, "usage", usage(0, 0)) } else { chunk }
}

impl Ollama {
    fn serves(&self, name: &str) -> bool {
        tagged(name).eq_ignore_ascii_case(&tagged(&self.0.model))
    }

    fn openai_entry(&self, id: &str) -> Value {
        json!({"id": id, "object": "model", "created": self.0.created, "owned_by": "library"})
    }

    fn native_entry(&self) -> Value {
        let name = tagged(&self.0.model);
        let digest = format!("{:016x}", tokens::word(&name)).repeat(4);
        json!({
            "name": name, "model": name, "size": WEIGHTS_BYTES, "digest": digest,
            "details": details(),
        })
    }

    /// Whether each passage stays. The oldest turns go until the rest fit, but system messages and
    /// the last turn are spared.
    fn kept(&self, conversation: &[Passage]) -> Vec<bool> {
        let length: usize = conversation.iter().map(|passage| passage.tokens.len()).sum();
        let mut excess = (length + tokens::reply_opening().len())
            .saturating_sub(self.0.profile.context as usize);
        let keep = |(index, passage): (usize, &Passage)| {
            let keep = passage.is_system || excess == 0 || index + 1 == conversation.len();
            if !keep {
                excess = excess.saturating_sub(passage.tokens.len());
            }
            keep
        };
        conversation.iter().enumerate().map(keep).collect()
    }

    fn show(&self, body: &[u8]) -> Result<Page, Fault> {
        self.resolve_model(&call::parse(body)?)?;
        let info = json!({
            "general.architecture": "qwen2", "qwen2.context_length": self.0.profile.context,
            "general.parameter_count": PARAMETERS,
        });
        let body = json!({
            "details": details(), "model_info": info, "capabilities": ["completion", "tools"],
            "modelfile": format!("FROM /models/blobs/sha256-{}\n", "5e".repeat(32)),
            "template": TEMPLATE,
        });
        Ok(json_page(StatusCode::OK, &body))
    }

    /// The native chat, as far as it tells whether a prompt fits. It generates nothing.
    fn size_chat(&self, body: &[u8]) -> Result<Page, Fault> {
        let (call, request): (Call, Value) = (call::parse(body)?, call::parse(body)?);
        let mut reply = json!({"model": self.resolve_model(&call)?, "done": true});
        let conversation = call.conversation()?;
        let kept = self.kept(&conversation);
        if request["_debug_render_only"] == true {
            // From the end, since the tools come before the first message.
            let messages = request["messages"].as_array().into_iter().flatten().rev();
            let shown = messages.zip(kept.iter().rev()).filter(|(_, kept)| **kept);
            let mut texts: Vec<_> =
                shown.filter_map(|(message, _)| message["content"].as_str()).collect();
            texts.reverse();
            reply["_debug_info"] = json!({"rendered_template": texts.join("\n")});
        } else if request["truncate"] == false {
            let tokens = chat_prompt(conversation).len();
            if tokens > self.0.profile.context as usize {
                let error = json!({"error": "the input length exceeds the context length"});
                return Ok(json_page(StatusCode::BAD_REQUEST, &error));
            }
            reply["prompt_eval_count"] = tokens.into();
        } else {
            let message = "the emulator's /api/chat does not stream; send `stream: false`";
            return Err(Fault::unreadable(message));
        }
        Ok(json_page(StatusCode::OK, &reply))
    }
}

impl Face for Ollama {
    fn http_behaviour(&self) -> HttpBehaviour {
        HttpBehaviour {
            idle_close: None,
            early_headers: false,
            closes_after_stream: false,
            holds_tool_calls: true,
            stream_type: "text/event-stream",
        }
    }

    fn dialect(&self) -> Dialect {
        Dialect {
            count_tokens: false,
            reports_cache: false,
            reports_incomplete: false,
            previous_response: |_| Ok(()),
            ..Dialect::USUAL
        }
    }

    fn describe(&self, path: &str, load: Load) -> Option<Page> {
        let body = match path {
            "/" => {
                return Some(page(
                    StatusCode::OK,
                    "text/plain; charset=utf-8",
                    "Ollama is running",
                ));
            }
            "/api/version" => json!({"version": VERSION}),
            "/api/tags" => {
                json!({"models": [with(self.native_entry(), "modified_at", "2026-01-01T00:00:00Z")]})
            }
            "/api/ps" => {
                if load.running + load.waiting == 0 {
                    self.1.store(load.totals.output_tokens, Ordering::Relaxed);
                }
                let nanos = self.1.load(Ordering::Relaxed) % 1_000_000_000;
                let expiry = format!("2300-01-01T00:00:00.{nanos:09}Z");
                let size = WEIGHTS_BYTES + KV_BYTES_PER_TOKEN * u64::from(self.0.profile.kv_tokens);
                let loaded = with(with(self.native_entry(), "expires_at", expiry), "size", size);
                let loaded = with(loaded, "size_vram", size);
                json!({"models": [with(loaded, "context_length", self.0.profile.context)]})
            }
            "/v1/models" => {
                json!({"object": "list", "data": [self.openai_entry(&tagged(&self.0.model))]})
            }
            _ => self.openai_entry(path.strip_prefix("/v1/models/").filter(|id| self.serves(id))?),
        };
        Some(json_page(StatusCode::OK, &body))
    }

    fn post_native(&self, path: &str, body: &[u8]) -> Result<Page, Fault> {
        match path {
            "/api/show" => self.show(body),
            "/api/chat" => self.size_chat(body),
            _ => Err(Fault::UnknownPath),
        }
    }

    fn native_chat(&self, path: &str, body: &[u8]) -> Result<Option<(Call, NativeReply)>, Fault> {
        if path != "/api/chat" {
            return Ok(None);
        }
        let (mut call, request): (Call, Value) = (call::parse(body)?, call::parse(body)?);
        let only_sizes = request["_debug_render_only"] == true || request["truncate"] == false;
        call.max_tokens = request["options"]["num_predict"].as_i64();
        Ok((call.stream == Some(false) && !only_sizes).then_some((call, native_reply)))
    }

    fn refuse(&self, fault: Fault) -> Page {
        let status = usual_status(&fault);
        let (kind, message) = match fault {
            Fault::UnknownPath => return page(status, "text/plain", "404 page not found"),
            Fault::UnknownModel(message) => ("not_found_error", message),
            Fault::QueueFull => {
                let message = "server busy, please try again.  maximum pending requests exceeded";
                ("api_error", message.into())
            }
            other => ("invalid_request_error", other.to_string()),
        };
        let error = json!({"message": message, "type": kind, "param": null, "code": null});
        json_page(status, &json!({"error": error}))
    }

    fn resolve_model(&self, call: &Call) -> Result<String, Fault> {
        match call.model.as_deref().unwrap_or_default() {
            "" => Err(Fault::invalid("model", "model is required")),
            asked if self.serves(asked) => Ok(asked.into()),
            asked => Err(Fault::UnknownModel(format!("model '{asked}' not found"))),
        }
    }

    fn order(&self, endpoint: Endpoint, _head: &Parts, call: &Call) -> Result<Order, Fault> {
        let (prefix, mut conversation) = match (endpoint, &call.prompt) {
            (Endpoint::Chat, _) => ("chatcmpl", call.conversation()?),
            (_, None | Some(Texts::One(Text::Words(_)))) => {
                ("cmpl", vec![tokens::message("user", call.single_prompt()?.tokens())])
            }
            _ => {
                let message = "json: cannot unmarshal array into Go struct field \
                               CompletionRequest.prompt of type string";
                return Err(Fault::invalid("prompt", message));
            }
        };
        let mut kept = self.kept(&conversation).into_iter();
        conversation.retain(|_| kept.next() == Some(true));
        Ok(Order {
            reply_id: format!("{prefix}-{}", fastrand::u32(..999)),
            model: self.resolve_model(call)?,
            prompt: self.fit(chat_prompt(conversation))?,
            max_tokens: lenient_limit(call.max_tokens),
            cache_salt: 0,
            shifts_context: true,
        })
    }

    /// Silently drops the start of a prompt that is too long.
    fn fit(&self, mut prompt: Vec<Token>) -> Result<Vec<Token>, Fault> {
        prompt.drain(..prompt.len().saturating_sub(self.0.profile.context as usize));
        Ok(prompt)
    }

    fn whole_reply(&self, job: &Job, _done: &Progress) -> Value {
        signed(completion(job, usage(job.prompt_tokens, job.output_tokens)))
    }

    fn role_chunk(&self, _job: &Job) -> Option<Value> {
        None
    }

    fn text_chunk(&self, job: &Job, text: &str) -> Value {
        choice_chunk(job, text, None)
    }

    fn closing_chunks(&self, job: &Job, last_text: &str, _done: &Progress) -> Vec<Value> {
        let mut chunks =
            vec![self.text_chunk(job, last_text), choice_chunk(job, "", Some(job.finish_reason))];
        if job.include_usage {
            chunks.push(signed(usage_chunk(job, usage(job.prompt_tokens, job.output_tokens))));
        }
        chunks
    }
}
