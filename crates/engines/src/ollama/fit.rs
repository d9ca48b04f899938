//! Asks Ollama whether a prompt fits, since on `/v1` it cuts one that does not and says nothing.

use serde_json::{Value, json};
use tailwise_protocol::{Piece, RequestView, walk_prompt};

use crate::{Fetch, ProbeError};

/// Ollama drops the oldest messages first, so if this one is rendered, all the others are too.
const MARKER: &str = "zq7zq";
/// Ollama sizes a history by counting its images, without looking at them.
const ANY_IMAGE: &str = "AA==";

/// `None` if this version cannot tell. It loads the model, as the request itself would.
pub async fn would_truncate(
    server: &impl Fetch,
    model: &str,
    request: &RequestView<'_>,
    context: u32,
) -> Result<Option<bool>, ProbeError> {
    let ask =
        async |path, question: &Value| server.fetch(path, Some(question.to_string().into())).await;
    if !request.endpoint.generates() {
        let inputs = long_inputs(request, context);
        if inputs.is_empty() {
            return Ok(Some(false));
        }
        let question = json!({"model": model, "input": inputs, "truncate": false});
        let status = ask("/api/embed", &question).await?.status;
        return Ok(matches!(status, 200 | 400).then_some(status == 400));
    }
    // Rendering takes no slot and leaves the cache alone.
    let mut question = native_chat(model, request, Some(MARKER));
    question["_debug_render_only"] = true.into();
    let answer = ask("/api/chat", &question).await?.json();
    match answer["_debug_info"]["rendered_template"].as_str() {
        Some(rendered) if rendered.contains(MARKER) => Ok(Some(false)),
        // The marker alone may have overflowed. Ask without it, which is exact but runs the prompt
        // if it fits.
        Some(_) => {
            let mut question = native_chat(model, request, None);
            question["truncate"] = false.into();
            Ok(Some(ask("/api/chat", &question).await?.status != 200))
        }
        // A version with no render-only mode has run the prompt, after cutting it if it was too
        // long.
        None => Ok((answer["prompt_eval_count"] == context).then_some(true)),
    }
}

/// Converts to Ollama's native chat. Where the APIs convert differently this takes the longer form,
/// since a shorter one could hide truncation.
fn native_chat(model: &str, request: &RequestView<'_>, opening: Option<&str>) -> Value {
    let mut chat = Chat::default();
    opening
        .into_iter()
        .flat_map(|text| [Piece::Input, Piece::Text(text)])
        .for_each(|piece| chat.take(piece));
    walk_prompt(request, &mut |piece| chat.take(piece));
    json!({
        "model": model,
        "messages": chat.messages.into_iter().map(Message::into_json).collect::<Value>(),
        "tools": request.tools().map(native_tool).collect::<Value>(),
        "stream": false,
        "options": {"num_predict": 1},
    })
}

/// Only an input with more bytes than the context has tokens can be too long.
fn long_inputs(request: &RequestView<'_>, context: u32) -> Vec<String> {
    let mut inputs = Vec::new();
    walk_prompt(request, &mut |piece| match piece {
        Piece::Text(text) if text.len() + 2 > context as usize => inputs.push(text.to_owned()),
        _ => {}
    });
    inputs
}

/// From the shape that chat, Responses or Messages gives it.
fn native_tool(tool: &str) -> Value {
    let tool: Value = serde_json::from_str(tool).unwrap_or_default();
    let function = tool.get("function").unwrap_or(&tool);
    let parameters = function.get("parameters").unwrap_or(&function["input_schema"]);
    let (name, description) = (&function["name"], &function["description"]);
    json!({"type": "function", "function": {"name": name, "description": description, "parameters": parameters}})
}

#[derive(Default)]
struct Chat {
    messages: Vec<Message>,
    /// How many of the next texts belong to a tool call: its name, then its arguments.
    call_parts: usize,
}

#[derive(Default)]
struct Message {
    role: String,
    content: String,
    thinking: String,
    images: usize,
    calls: Vec<[String; 2]>,
}

impl Chat {
    fn take(&mut self, piece: Piece<'_>) {
        let is_assistants = self.messages.last().is_some_and(|last| last.role == "assistant");
        let role = match piece {
            Piece::Message(role) if role.ends_with("_output") => Some("tool"),
            Piece::Message(role) => Some(role),
            Piece::Input => Some("user"),
            Piece::ToolCall | Piece::Reasoning(_) if !is_assistants => Some("assistant"),
            _ => None,
        };
        if let Some(role) = role {
            // Messages puts tool results in a user's turn, which Ollama then leaves out.
            self.messages.pop_if(|last| {
                role == "tool" && last.role == "user" && last.content.is_empty() && last.images == 0
            });
            self.messages.push(Message::of(role));
            self.call_parts = 0;
        }
        let Some(message) = self.messages.last_mut() else { return };
        match (piece, message.calls.last_mut()) {
            (Piece::Text(text), Some(call)) if self.call_parts > 0 => {
                call[2 - self.call_parts] = text.into();
                self.call_parts -= 1;
            }
            (Piece::Text(text) | Piece::Billing(text), _) => {
                let separator = if message.content.is_empty() { "" } else { "\n\n" };
                message.content.extend([separator, text]);
            }
            (Piece::Reasoning(text), _) => message.thinking += text,
            (Piece::Media(_), _) => message.images += 1,
            (Piece::ToolCall, _) => {
                message.calls.push(Default::default());
                self.call_parts = 2;
            }
            _ => {}
        }
    }
}

impl Message {
    fn of(role: &str) -> Self {
        Self { role: role.into(), ..Self::default() }
    }

    fn into_json(self) -> Value {
        let call = |[name, text]: [String; 2]| {
            let arguments = serde_json::from_str(&text).ok().filter(Value::is_object);
            json!({"function": {"name": name, "arguments": arguments.unwrap_or(json!({"input": text}))}})
        };
        json!({
            "role": self.role,
            "content": self.content,
            "thinking": self.thinking,
            "images": vec![ANY_IMAGE; self.images],
            "tool_calls": self.calls.into_iter().map(call).collect::<Value>(),
        })
    }
}
