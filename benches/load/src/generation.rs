//! The reply that a request's script asks for, in vLLM's shapes.

use std::ops::Range;

use memchr::memmem;

use crate::script::{Script, WORD};

const ENVELOPE: &str =
    r#""id":"chatcmpl-0123456789abcdef0123456789abcdef","created":1,"model":"stub""#;

pub struct Generation {
    pub script: Script,
    pub streams: bool,
    is_chat: bool,
    with_usage: bool,
    /// Of the script's output. It starts later if the request has the beginning.
    tokens: Range<usize>,
}

impl Generation {
    /// It searches the body, and never parses it.
    pub fn of(body: &[u8], is_chat: bool) -> Result<Self, &'static str> {
        let has = |text: &str| memmem::find(body, text.as_bytes()).is_some();
        let (script, rest) = Script::find(body).ok_or("no script")?;
        let mut tokens = 0..script.output_tokens();
        if script.tenant.is_some() {
            let continues = has(r#""continue_final_message":true"#);
            if continues && !has(r#""add_generation_prompt":false"#) {
                return Err("continue_final_message needs add_generation_prompt to be false");
            }
            // Without the flag, an assistant's message is history, and a new reply begins.
            if continues || !is_chat {
                tokens.start = memmem::find_iter(rest, WORD).count().min(tokens.end);
            }
            tokens.end = tokens.end.min(tokens.start + max_tokens(body).ok_or("no max_tokens")?);
        }
        let streams = has(r#""stream":true"#);
        let with_usage = streams && has(r#""include_usage":true"#);
        Ok(Self { script, streams, is_chat, with_usage, tokens })
    }

    pub fn whole(&self) -> String {
        let text = self.script.text(self.tokens.clone());
        let (object, content) = match self.is_chat {
            true => (
                "chat.completion",
                format!(r#""message":{{"role":"assistant","content":"{text}"}}"#),
            ),
            false => ("text_completion", format!(r#""text":"{text}""#)),
        };
        let (choices, usage) = (choices(&content, self.finish_reason()), self.usage());
        format!(r#"{{{ENVELOPE},"object":"{object}",{choices},{usage}}}"#)
    }

    /// The events that carry text, each as an HTTP chunk.
    pub fn text_events(&self) -> impl Iterator<Item = String> {
        let size = self.script.chunk_tokens.max(1);
        self.tokens.clone().step_by(size).map(move |first| {
            let text = self.script.text(first..self.tokens.end.min(first + size));
            let content = match self.is_chat {
                true => format!(r#""delta":{{"content":"{text}"}}"#),
                false => format!(r#""text":"{text}""#),
            };
            self.chunk(&choices(&content, "null"))
        })
    }

    /// All that follows them.
    pub fn ending(&self) -> String {
        let nothing = if self.is_chat { r#""delta":{}"# } else { r#""text":"""# };
        let mut events = self.chunk(&choices(nothing, self.finish_reason()));
        if self.with_usage {
            events += &self.chunk(&format!(r#""choices":[],{}"#, self.usage()));
        }
        events + &event("[DONE]") + "0\r\n\r\n"
    }

    fn finish_reason(&self) -> &'static str {
        let stops = self.script.tenant.is_some() && self.tokens.end == self.script.output_tokens();
        if stops { r#""stop""# } else { r#""length""# }
    }

    fn usage(&self) -> String {
        let (prompt, output) = (self.script.prompt_tokens + self.tokens.start, self.tokens.len());
        let total = prompt + output;
        format!(
            r#""usage":{{"prompt_tokens":{prompt},"completion_tokens":{output},"total_tokens":{total}}}"#
        )
    }

    fn chunk(&self, fields: &str) -> String {
        let object = if self.is_chat { "chat.completion.chunk" } else { "text_completion" };
        event(&format!(r#"{{{ENVELOPE},"object":"{object}",{fields}}}"#))
    }
}

fn max_tokens(body: &[u8]) -> Option<usize> {
    const KEY: &[u8] = br#""max_tokens":"#;
    let rest = &body[memmem::find(body, KEY)? + KEY.len()..];
    let digits = rest.iter().take_while(|it| it.is_ascii_digit()).count();
    str::from_utf8(&rest[..digits]).ok()?.parse().ok()
}

fn choices(content: &str, finish_reason: &str) -> String {
    format!(
        r#""choices":[{{"index":0,{content},"logprobs":null,"finish_reason":{finish_reason}}}]"#
    )
}

fn event(data: &str) -> String {
    format!("{:x}\r\ndata: {data}\n\n\r\n", data.len() + "data: \n\n".len())
}
