//! One reply, from a chat completion, a text completion or Ollama's `/api/generate`.

use serde_json::Value;

/// OpenAI and vLLM write -9999 for a token that cannot be chosen.
const IMPOSSIBLE: f64 = -1000.0;

#[derive(Clone, Debug, Default)]
pub(crate) struct Reply {
    pub reasoning: String,
    pub content: String,
    /// Each call's function and arguments.
    pub tool_calls: Vec<(String, String)>,
    /// It reached an output limit.
    pub is_cut_off: bool,
    pub prompt_tokens: Option<u64>,
    pub output_tokens: Option<u64>,
    /// Empty without log-probabilities.
    pub steps: Vec<Step>,
}

/// One token of a reply.
#[derive(Clone, Debug)]
pub(crate) struct Step {
    pub chosen: Token,
    /// The likeliest tokens there, best first. There are at least two.
    pub top: Vec<Token>,
}

#[derive(Clone, Debug)]
pub(crate) struct Token {
    pub text: String,
    pub logprob: f64,
}

impl Reply {
    /// `None` if `json` is no reply.
    pub fn read(json: &Value) -> Option<Self> {
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        if json["response"].is_string() {
            return Some(Self {
                content: text(&json["response"]),
                prompt_tokens: json["prompt_eval_count"].as_u64(),
                steps: steps(&json["logprobs"]),
                ..Self::default()
            });
        }
        let choice = json["choices"].get(0)?;
        let (message, logprobs) = (&choice["message"], &choice["logprobs"]);
        let call =
            |call: &Value| (text(&call["function"]["name"]), text(&call["function"]["arguments"]));
        let count = |name| json["usage"][name].as_u64().filter(|count| *count > 0);
        let reasoning = message["reasoning_content"].as_str().or(message["reasoning"].as_str());
        Some(Self {
            reasoning: reasoning.unwrap_or_default().into(),
            content: text(message.get("content").unwrap_or(&choice["text"])),
            tool_calls: list(&message["tool_calls"]).map(call).collect(),
            is_cut_off: choice["finish_reason"] == "length",
            prompt_tokens: count("prompt_tokens"),
            output_tokens: count("completion_tokens"),
            steps: logprobs.get("content").map_or_else(|| columns(logprobs), steps),
        })
    }

    /// All that the model wrote. Engines differ in the space that they trim.
    pub fn text(&self) -> String {
        format!("{}{}", self.reasoning, self.content).trim().to_owned()
    }

    pub fn reasons_in_content(&self) -> bool {
        self.content.trim_start().starts_with("<think>")
    }

    /// Whether both servers made the same prompt of the request, as far as their counts tell.
    pub fn has_prompt_of(&self, other: &Self) -> bool {
        self.prompt_tokens.zip(other.prompt_tokens).is_none_or(|(own, other)| own == other)
    }
}

impl Step {
    pub fn logprob_of(&self, text: &str) -> Option<f64> {
        self.top.iter().find(|token| token.text == text).map(|token| token.logprob)
    }

    pub fn best(&self) -> &Token {
        self.top.first().unwrap_or(&self.chosen)
    }

    /// No token that is not listed is likelier than this.
    pub fn floor(&self) -> f64 {
        self.top.last().unwrap_or(&self.chosen).logprob
    }

    fn new(chosen: Option<Token>, top: impl Iterator<Item = Token>) -> Option<Self> {
        let mut top: Vec<_> = top.collect();
        top.sort_by(|a, b| b.logprob.total_cmp(&a.logprob));
        // Probabilities that were taken after sampling at temperature 0 name one token only.
        Some(Self { chosen: chosen?, top }).filter(|step| step.top.len() > 1)
    }
}

impl Token {
    /// Engines show the token that ends a reply as nothing, or as a tag such as `<|im_end|>`.
    pub fn may_end_reply(&self) -> bool {
        self.text.is_empty() || (self.text.starts_with('<') && self.text.ends_with('>'))
    }

    fn new(text: Option<&str>, logprob: &Value) -> Option<Self> {
        let logprob = logprob.as_f64().filter(|logprob| *logprob > IMPOSSIBLE)?;
        Some(Self { text: text.unwrap_or_default().into(), logprob })
    }
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn steps(entries: &Value) -> Vec<Step> {
    let token = |entry: &Value| Token::new(entry["token"].as_str(), &entry["logprob"]);
    let step = |entry| Step::new(token(entry), list(&entry["top_logprobs"]).filter_map(token));
    list(entries).map_while(step).collect()
}

/// The form of text completions, with a list for each field.
fn columns(logprobs: &Value) -> Vec<Step> {
    let step = |(at, text): (usize, &Value)| {
        let top = logprobs["top_logprobs"][at].as_object()?.iter();
        let top = top.filter_map(|(text, logprob)| Token::new(Some(text), logprob));
        Step::new(Token::new(text.as_str(), &logprobs["token_logprobs"][at]), top)
    };
    list(&logprobs["tokens"]).enumerate().map_while(step).collect()
}
