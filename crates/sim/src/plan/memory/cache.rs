//! What a layer keeps for a request, and how GPUs share that.

use anyhow::ensure;

#[derive(Clone, Copy, Debug)]
pub struct Cache {
    /// The parts that can go to different GPUs. With more GPUs than that, they keep copies.
    pub heads: f64,
    /// Of one head, in one entry.
    pub values: f64,
    /// `None` for the KV cache's own precision.
    pub bits: Option<f64>,
    pub entries: Entries,
}

#[derive(Clone, Copy, Debug)]
pub enum Entries {
    /// One for every so many tokens.
    Every(f64),
    /// One for each of the last so many tokens.
    Window(f64),
    One,
}

impl Cache {
    pub fn of_tokens(heads: f64, values: f64, window: Option<f64>) -> Self {
        let entries = window.map_or(Entries::Every(1.0), Entries::Window);
        Self { heads, values, bits: None, entries }
    }

    /// A recurrent state, whose size does not depend on the context.
    pub fn state(heads: f64, values: f64, bits: f64) -> Self {
        Self { heads, values, bits: Some(bits), entries: Entries::One }
    }

    /// Over all the GPUs that share its layer.
    pub fn bytes(&self, tokens: f64, kv_bits: f64, gpus: f64) -> f64 {
        let entries = match self.entries {
            Entries::Every(stride) => tokens / stride,
            Entries::Window(window) => tokens.min(window),
            Entries::One => 1.0,
        };
        (self.heads / gpus).ceil() * gpus * self.values * entries * self.bits.unwrap_or(kv_bits)
            / 8.0
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Parallelism {
    /// Each GPU has some heads of every layer, as in vLLM and SGLang.
    Tensor { attention_heads: Option<f64> },
    /// Each GPU has some whole layers, as in llama.cpp.
    Layers,
}

impl Parallelism {
    pub fn gpus_for_each_layer(self, gpus: u32) -> anyhow::Result<f64> {
        let Self::Tensor { attention_heads } = self else { return Ok(1.0) };
        if let Some(heads) = attention_heads {
            ensure!(
                heads % f64::from(gpus) == 0.0,
                "--gpus must divide its {heads} attention heads"
            );
        }
        Ok(gpus.into())
    }
}
