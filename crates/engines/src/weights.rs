//! What engines tell of a model's weights.

use xxhash_rust::xxh3::xxh3_64;

use crate::ModelFacts;

/// The bits that a weight takes in a Q8_0 file, whose norms are kept at full width.
const Q8_0_BITS: std::ops::Range<f64> = 8.5..8.6;
/// A file has more bits a weight than its name says, for scales and for tensors that are kept wide.
/// In a small model the embeddings add nearly this many.
const MOST_EXTRA_BITS: f64 = 4.0;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Weights {
    /// llama.cpp counts the tensors, and Ollama all of the model's files.
    pub bytes: Option<u64>,
    pub parameters: Option<u64>,
    /// The SHA-256 of the file, in hex.
    pub digest: Option<String>,
    /// What it computes in, such as `bfloat16`.
    pub dtype: Option<String>,
}

impl Weights {
    /// A GGUF file's quantization: what its name says, as in `Qwen3-8B-Q4_K_M.gguf`, unless its size
    /// rules that out. Then it is what the size says, such as `5.4-bit`.
    pub(crate) fn quantization_of_gguf(&self, path: &str) -> Option<String> {
        let sizes = self.bytes.zip(self.parameters);
        let bits = sizes.map(|(bytes, parameters)| bytes as f64 * 8.0 / parameters as f64);
        match (named_in(path), bits) {
            (named, None) => named.map(|(name, _)| name),
            (Some((name, least)), Some(bits))
                if (least..least + MOST_EXTRA_BITS).contains(&bits) =>
            {
                Some(name)
            }
            (_, Some(bits)) if Q8_0_BITS.contains(&bits) => Some("Q8_0".into()),
            (named, Some(bits)) => named.map(|_| format!("{bits:.1}-bit")),
        }
    }
}

/// The quantization in a file's name, and its nominal bits a weight.
fn named_in(path: &str) -> Option<(String, f64)> {
    let read = |part: &str| {
        let rest = ["IQ", "Q", "BF", "F"].iter().find_map(|prefix| part.strip_prefix(prefix))?;
        let bits: u8 = rest.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()?;
        Some((part.to_owned(), f64::from(bits)))
    };
    path.rsplit('/').next()?.to_ascii_uppercase().rsplit(['-', '.']).find_map(read)
}

impl ModelFacts {
    /// Equal for weights of the same size and format, which should therefore decode equally fast.
    /// It does not tell one fine-tune from another. `None` if the engine says too little.
    pub fn weights_id(&self) -> Option<u64> {
        let hash = |text: Option<&str>| text.map_or(0, |text| xxh3_64(text.as_bytes()));
        let parts = match (self.weights.parameters, self.quantization.as_deref()) {
            (Some(parameters), format @ Some(_)) => [parameters, hash(format), 0],
            (Some(parameters), None) => [parameters, self.weights.bytes?, 0],
            // The folder of a GGUF file may hold any others.
            (None, _) if self.file.is_some() => return None,
            (None, format) => [
                hash(Some(self.origin.as_ref()?)),
                hash(format),
                hash(self.weights.dtype.as_deref()),
            ],
        };
        Some(xxh3_64(parts.map(u64::to_le_bytes).as_flattened()))
    }
}
