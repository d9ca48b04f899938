//! The sampling defaults that engines state.

use tailwise_diagnosis::Sampling;

/// The settings that change which token is drawn. llama.cpp and Ollama give them the same names.
const NUMBERS: [&str; 13] = [
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "typical_p",
    "repeat_penalty",
    "presence_penalty",
    "frequency_penalty",
    "dry_multiplier",
    "xtc_probability",
    "dynatemp_range",
    "mirostat",
    // Ollama's output limit for a request that sets none.
    "num_predict",
];

pub(crate) fn from_numbers(value_of: impl Fn(&str) -> Option<f64>) -> Sampling {
    // Engines keep them in 32 bits, and llama.cpp prints 0.8 as 0.800000011920929.
    let read = |key: &str| Some((key.to_owned(), (value_of(key)? as f32).to_string()));
    Sampling(NUMBERS.into_iter().filter_map(read).collect())
}
