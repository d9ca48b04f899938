use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use serde_json::Value;
use tinyufo::TinyUfo;
use tokenizers::{EncodeOptions, Override};
use xxhash_rust::xxh3::xxh3_64;

/// Text is counted and remembered in spans of about this size, so a prompt that grows at its end
/// costs only its new spans.
const SPAN_BYTES: usize = 4096;
const MEMO_ENTRIES: usize = 131_072;

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error("cannot read {}: {reason}", path.display())]
    Unreadable { path: PathBuf, reason: std::io::Error },
    #[error("{} is not a usable tokenizer.json: {reason}", path.display())]
    Invalid { path: PathBuf, reason: String },
    #[error("cannot get {id} from the Hub: {reason}")]
    Download { id: String, reason: String },
}

/// A model's tokenizer, with a memo of the text that it has counted.
pub struct Tokenizer {
    /// No other tokenizer of this process has had it.
    pub(crate) id: u64,
    pipeline: tokenizers::Tokenizer,
    memo: TinyUfo<u64, u32>,
    tokenized_bytes: AtomicU64,
}

impl Tokenizer {
    /// `path` is a `tokenizer.json`, or its folder.
    pub fn load(path: &Path) -> Result<Self, LoadError> {
        let path = if path.is_dir() { path.join("tokenizer.json") } else { path.to_owned() };
        let text = std::fs::read_to_string(&path)
            .map_err(|reason| LoadError::Unreadable { path: path.clone(), reason })?;
        Self::parse(&text).map_err(|error| LoadError::Invalid { path, reason: error.to_string() })
    }

    pub(crate) fn parse(text: &str) -> tokenizers::Result<Self> {
        static LOADED: AtomicU64 = AtomicU64::new(0);
        let mut file: Value = serde_json::from_str(&tailwise_core::without_bom(text))?;
        add_missing_bytes(&mut file);
        Ok(Self {
            id: LOADED.fetch_add(1, Ordering::Relaxed),
            pipeline: tokenizers::from_str(&file.to_string())?,
            memo: TinyUfo::new(MEMO_ENTRIES, MEMO_ENTRIES),
            tokenized_bytes: AtomicU64::new(0),
        })
    }

    /// `None` if this tokenizer cannot encode the text.
    pub fn count(&self, text: &str) -> Option<usize> {
        spans(text).map(|span| self.count_span(span).map(|tokens| tokens as usize)).sum()
    }

    /// How much text has been tokenized rather than remembered.
    pub fn tokenized_bytes(&self) -> u64 {
        self.tokenized_bytes.load(Ordering::Relaxed)
    }

    fn count_span(&self, span: &str) -> Option<u32> {
        let key = xxh3_64(span.as_bytes());
        if let Some(tokens) = self.memo.get(&key) {
            return Some(tokens);
        }
        let mut options = EncodeOptions::no_specials();
        (options.padding, options.truncation) = (Override::Off, Override::Off);
        let mut ids = Vec::with_capacity(span.len() / 3);
        self.pipeline.encode_into(span, &options, &mut ids).ok()?;
        self.tokenized_bytes.fetch_add(span.len() as u64, Ordering::Relaxed);
        self.memo.force_put(key, ids.len() as u32, 1);
        Some(ids.len() as u32)
    }
}

/// Cuts before a space that follows a word, where pre-tokenizers cut anyway.
fn spans(mut text: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let is_cut = |pair: &[u8]| pair[1] == b' ' && !pair[0].is_ascii_whitespace();
        let end = match text.as_bytes().get(..SPAN_BYTES) {
            None => text.len(),
            Some(head) => match head.windows(2).rposition(is_cut) {
                Some(at) => at + 1,
                None => text.floor_char_boundary(SPAN_BYTES),
            },
        };
        let span;
        (span, text) = text.split_at(end);
        (!span.is_empty()).then_some(span)
    })
}

/// The library refuses a byte-level vocabulary that lacks some bytes, as SmolLM2's does. Only
/// counts matter here, so each gets a new id.
fn add_missing_bytes(file: &mut Value) {
    if !file["pre_tokenizer"].to_string().contains("\"ByteLevel\"") {
        return;
    }
    let added = file["added_tokens"].as_array().into_iter().flatten();
    let last_added = added.filter_map(|token| token["id"].as_u64()).max();
    let Some(vocab) = file.pointer_mut("/model/vocab").and_then(Value::as_object_mut) else {
        return;
    };
    let mut last_id = vocab.values().filter_map(Value::as_u64).max().max(last_added).unwrap_or(0);
    // GPT-2's alphabet: visible bytes stand for themselves, and the other 68 follow U+00FF.
    for symbol in ('!'..='~').chain('¡'..='¬').chain('®'..='\u{143}') {
        vocab.entry(symbol).or_insert_with(|| {
            last_id = last_id.saturating_add(1);
            last_id.into()
        });
    }
}
