//! A request's body, read as far as all engines agree on it.

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::fault::Fault;
use crate::tokens::{self, Passage, Token};

/// The fields that the emulator acts on. The rest steer sampling, which it does not do.
#[derive(Deserialize)]
pub(crate) struct Call {
    pub model: Option<String>,
    messages: Option<Vec<Message>>,
    continue_final_message: Option<bool>,
    tools: Option<Vec<Value>>,
    pub prompt: Option<Texts>,
    pub input: Option<Texts>,
    pub max_tokens: Option<i64>,
    pub max_completion_tokens: Option<i64>,
    pub n: Option<u32>,
    pub stream: Option<bool>,
    pub stream_options: Option<StreamOptions>,
    pub cache_salt: Option<String>,
    pub encoding_format: Option<String>,
    pub dimensions: Option<usize>,
    #[serde(flatten)]
    pub others: serde_json::Map<String, Value>,
}

#[derive(Deserialize)]
pub(crate) struct StreamOptions {
    pub include_usage: Option<bool>,
}

#[derive(Deserialize)]
struct Message {
    role: String,
    content: Option<Content>,
    tool_calls: Option<Vec<Value>>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "content must be a string or a list of parts")]
enum Content {
    Text(String),
    Parts(Vec<Value>),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string, a list of token ids, or a list of either")]
pub(crate) enum Texts {
    One(Text),
    Many(Vec<Text>),
}

#[derive(Deserialize)]
#[serde(untagged)]
pub(crate) enum Text {
    Words(String),
    Ids(Vec<u32>),
}

impl Texts {
    pub fn as_slice(&self) -> &[Text] {
        match self {
            Self::One(text) => std::slice::from_ref(text),
            Self::Many(texts) => texts,
        }
    }
}

impl Text {
    pub fn tokens(&self) -> Vec<Token> {
        match self {
            Self::Words(text) => tokens::words(text).collect(),
            Self::Ids(ids) => ids.iter().copied().map(Token::from).collect(),
        }
    }
}

pub(crate) fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T, Fault> {
    serde_json::from_slice(body).map_err(|error| {
        if error.is_data() {
            Fault::unreadable(error)
        } else {
            Fault::MalformedJson(error.to_string())
        }
    })
}

impl Call {
    pub fn is_stream(&self) -> bool {
        self.stream == Some(true)
    }

    /// The tools, if any, and then each message.
    pub fn conversation(&self) -> Result<Vec<Passage>, Fault> {
        let messages = self.messages.as_deref().filter(|messages| !messages.is_empty());
        let messages =
            messages.ok_or_else(|| Fault::invalid("messages", "'messages' is required"))?;
        let tools = self.tools.as_deref().filter(|tools| !tools.is_empty());
        let tools = tools.map(|tools| tokens::message("system", json_tokens(tools)));
        Ok(tools.into_iter().chain(messages.iter().map(Message::passage)).collect())
    }

    /// The words of the assistant's last message, if the reply is to go on from that.
    pub fn prefill_length(&self) -> Option<u32> {
        let content = self.messages_and_prefill().1?.content.iter().flat_map(Content::texts);
        Some(content.flat_map(tokens::words).count() as u32)
    }

    fn messages_and_prefill(&self) -> (&[Message], Option<&Message>) {
        match self.messages.as_deref().unwrap_or_default() {
            [earlier @ .., last]
                if last.role == "assistant" && self.continue_final_message == Some(true) =>
            {
                (earlier, Some(last))
            }
            all => (all, None),
        }
    }

    pub fn offers_tool(&self, name: &str) -> bool {
        self.tools.iter().flatten().any(|tool| tool.get("function").unwrap_or(tool)["name"] == name)
    }

    /// The texts that came after the assistant last spoke.
    pub fn last_turn(&self) -> impl Iterator<Item = &str> {
        let newest_first = self.messages_and_prefill().0.iter().rev();
        let turn = newest_first.take_while(|message| message.role != "assistant");
        turn.filter_map(|message| message.content.as_ref()).flat_map(Content::texts)
    }

    pub fn single_prompt(&self) -> Result<&Text, Fault> {
        match self.prompt.as_ref().map(Texts::as_slice) {
            Some([text]) => Ok(text),
            Some(_) => Err(Fault::invalid("prompt", "the emulator takes one prompt a request")),
            None => Err(Fault::invalid("prompt", "'prompt' is required")),
        }
    }

    /// The N of a `[[tokens=N]]` in the last message or the prompt.
    pub fn marked_length(&self) -> Result<Option<u32>, Fault> {
        let last_message = self.messages_and_prefill().0.last();
        let texts = match (last_message.and_then(|last| last.content.as_ref()), &self.prompt) {
            (Some(content), _) => content.texts(),
            (None, Some(prompt)) => match prompt.as_slice() {
                [Text::Words(text)] => vec![text.as_str()],
                _ => vec![],
            },
            (None, None) => vec![],
        };
        let Some((_, rest)) = texts.iter().rev().find_map(|text| text.rsplit_once("[[tokens="))
        else {
            return Ok(None);
        };
        match rest.split_once("]]").map(|(number, _)| number.parse()) {
            Some(Ok(length @ 1..)) => Ok(Some(length)),
            _ => Err(Fault::unreadable("the N in [[tokens=N]] must be a whole number, 1 or more")),
        }
    }
}

impl Content {
    fn texts(&self) -> Vec<&str> {
        match self {
            Self::Text(text) => vec![text],
            Self::Parts(parts) => parts.iter().filter_map(part_text).collect(),
        }
    }
}

impl Message {
    fn passage(&self) -> Passage {
        let mut content = Vec::new();
        match &self.content {
            Some(Content::Text(text)) => content.extend(tokens::words(text)),
            Some(Content::Parts(parts)) => {
                for part in parts {
                    match part_text(part) {
                        Some(text) => content.extend(tokens::words(text)),
                        None => content.extend(tokens::media(part)),
                    }
                }
            }
            None => {}
        }
        content.extend(json_tokens(self.tool_calls.as_deref().unwrap_or_default()));
        tokens::message(&self.role, content)
    }
}

fn part_text(part: &Value) -> Option<&str> {
    part.get("text")?.as_str()
}

fn json_tokens(values: &[Value]) -> Vec<Token> {
    let mut all = Vec::new();
    for value in values {
        all.extend(tokens::words(&value.to_string()));
    }
    all
}
