//! Replies that are written down in advance, so that an agent can be led through a task.

use std::str::FromStr;
use std::sync::Arc;

use serde::Deserialize;
use serde_json::{Map, Value};

use crate::call::Call;

/// Rules that are tried in order. They keep no state, so any engine can serve any turn.
#[derive(Clone, Debug, Default)]
pub struct Script(Vec<Arc<Rule>>);

#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct InvalidScript(#[from] serde_json::Error);

#[derive(Debug, Deserialize)]
#[serde(try_from = "WrittenRule")]
pub(crate) struct Rule {
    when: String,
    pub tool: Option<String>,
    /// The text, or the tool's arguments, a token each. There is at least one.
    pub pieces: Vec<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct WrittenRule {
    #[serde(default)]
    when: String,
    say: Option<String>,
    call: Option<String>,
    arguments: Option<Map<String, Value>>,
}

impl TryFrom<WrittenRule> for Rule {
    type Error = &'static str;

    fn try_from(rule: WrittenRule) -> Result<Self, Self::Error> {
        let text = match (rule.say, &rule.call, rule.arguments) {
            (Some(text), None, None) if !text.is_empty() => text,
            (None, Some(_), arguments) => Value::from(arguments.unwrap_or_default()).to_string(),
            _ => {
                return Err(
                    "a rule needs either some text in `say`, or `call` and its `arguments`",
                );
            }
        };
        let pieces = text.split_inclusive(char::is_whitespace).map(String::from).collect();
        Ok(Self { when: rule.when, tool: rule.call, pieces })
    }
}

impl FromStr for Script {
    type Err = InvalidScript;

    fn from_str(json: &str) -> Result<Self, InvalidScript> {
        let rules: Vec<Rule> = serde_json::from_str(json)?;
        Ok(Self(rules.into_iter().map(Arc::new).collect()))
    }
}

impl Script {
    pub(crate) fn rule_for(&self, chat: &Call) -> Option<Arc<Rule>> {
        let applies = |rule: &&Arc<Rule>| {
            rule.tool.as_deref().is_none_or(|tool| chat.offers_tool(tool))
                && (rule.when.is_empty() || chat.last_turn().any(|text| text.contains(&rule.when)))
        };
        self.0.iter().find(applies).cloned()
    }
}
