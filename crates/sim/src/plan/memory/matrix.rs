//! A model's weight matrices, under the names by which quantization configs pick them.

use super::cache::Cache;

/// What stands before `layers` in a checkpoint's names.
const ROOTS: [&str; 5] =
    ["model.", "model.language_model.", "language_model.model.", "backbone.", ""];
const HEADS: [&str; 3] = ["lm_head", "language_model.lm_head", "head"];
const MLPS: [&str; 6] = ["mlp", "block_sparse_moe", "feed_forward", "ffn", "mixer", "moe"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Module {
    Attention,
    Recurrent,
    Mlp,
    Experts,
    /// In a layer that has a dense MLP too, and names them apart from it.
    ExpertsBesideMlp,
    SharedExperts,
    /// The output embedding, which is quantized only where a config names it.
    Head,
    Embedding,
    /// Norms, routers and convolutions, which are never quantized.
    Small,
}

#[derive(Clone, Copy, Debug)]
pub struct Matrix {
    pub layer: usize,
    pub module: Module,
    /// Its own names in different families, between bars.
    pub name: &'static str,
    pub parameters: f64,
}

/// Some of a model's matrices, and the caches that go with them.
#[derive(Default)]
pub struct Parts {
    /// The one that is being added.
    pub layer: usize,
    pub matrices: Vec<Matrix>,
    pub caches: Vec<Cache>,
}

impl Parts {
    pub fn add(&mut self, module: Module, matrices: &[(&'static str, f64)]) {
        let layer = self.layer;
        let matrix = |&(name, parameters): &(_, _)| Matrix { layer, module, name, parameters };
        self.matrices.extend(matrices.iter().map(matrix));
    }

    pub fn add_small(&mut self, parameters: f64) {
        self.add(Module::Small, &[("", parameters)]);
    }
}

impl Matrix {
    pub fn is_expert(&self) -> bool {
        matches!(self.module, Module::Experts | Module::ExpertsBesideMlp)
    }

    /// Every full name that it may have in a checkpoint. The first expert stands for all.
    pub fn spellings(&self) -> Vec<String> {
        let (blocks, inner): (&[&str], &[&str]) = match self.module {
            Module::Attention => (&["self_attn", "attn", "mixer"], &[""]),
            Module::Recurrent => (&["linear_attn", "mamba", "mixer"], &[""]),
            Module::Mlp => (&MLPS, &[""]),
            Module::Experts => (&MLPS, &["experts.0.", "experts."]),
            Module::ExpertsBesideMlp => (&["experts", "moe.experts"], &["0.", ""]),
            Module::SharedExperts => (&MLPS, &["shared_experts.", "shared_expert."]),
            Module::Head => return HEADS.map(String::from).into(),
            Module::Embedding | Module::Small => return Vec::new(),
        };
        let mut spellings = Vec::new();
        for (root, block) in
            ROOTS.iter().flat_map(|root| blocks.iter().map(move |block| (root, block)))
        {
            for inner in inner {
                let spell = |name| format!("{root}layers.{}.{block}.{inner}{name}", self.layer);
                spellings.extend(self.name.split('|').map(spell));
            }
        }
        spellings
    }
}
