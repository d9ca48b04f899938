//! Requests from a file of the user's own prompts.

use std::path::Path;

use fastrand::Rng;
use serde_json::Value;
use tailwise_workload::Prompt;

use crate::additions::hash;

/// For the estimate that stands in when a server counts no tokens.
const BYTES_A_TOKEN: usize = 4;

pub(crate) struct RealPrompts {
    prompts: Vec<Prompt>,
    pub hash: String,
}

impl RealPrompts {
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let prompts = Prompt::read_all(path)?;
        let messages: Vec<_> = prompts.iter().map(|prompt| &prompt.messages).collect();
        Ok(Self { hash: hash(&serde_json::to_string(&messages)?), prompts })
    }

    /// Positions in the file, in an order that `rng` decides. Each prompt comes once before any
    /// comes again, and positions past the end are those of a later lap.
    pub fn order(&self, rng: &mut Rng) -> impl Iterator<Item = u64> + use<> {
        let count = self.prompts.len() as u64;
        let mut lap: Vec<_> = (0..count).collect();
        rng.shuffle(&mut lap);
        (0..).map(move |nth: u64| nth / count * count + lap[(nth % count) as usize])
    }

    pub fn lap(&self, position: u64) -> u64 {
        position / self.prompts.len() as u64
    }

    pub fn estimated_tokens(&self, position: u64) -> u32 {
        self.at(position).text().len().div_ceil(BYTES_A_TOKEN) as u32
    }

    /// `opening` goes before the first user message, so a system prompt can still be cached.
    pub fn messages(&self, position: u64, opening: Option<String>) -> Vec<Value> {
        let mut messages = self.at(position).messages.clone();
        let first = messages.iter_mut().find(|message| message["role"] == "user");
        match (first.and_then(|message| message.get_mut("content")), opening) {
            (Some(Value::String(text)), Some(opening)) => text.insert_str(0, &opening),
            (Some(Value::Array(parts)), Some(opening)) => {
                parts.insert(0, serde_json::json!({"type": "text", "text": opening}));
            }
            _ => {}
        }
        messages
    }

    fn at(&self, position: u64) -> &Prompt {
        &self.prompts[(position % self.prompts.len() as u64) as usize]
    }
}
