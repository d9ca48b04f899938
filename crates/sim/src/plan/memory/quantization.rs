//! How many bits each matrix takes, from `quantization_config` or ModelOpt's `hf_quant_config.json`.

mod format;
mod names;

use anyhow::{Context, bail, ensure};
use serde_json::Value;

use super::config::Config;
use super::matrix::{Matrix, Module};
use format::{MXFP4_BITS, UNQUANTIZED_BITS};
use names::Names;

/// Each quantizer's field for the modules that it left alone.
const SKIPPED: [&str; 6] = [
    "modules_to_not_convert",
    "ignore",
    "ignored_layers",
    "exclude_modules",
    "exclude",
    "llm_int8_skip_modules",
];
/// Fields that change sizes in ways that are not worked out here.
const UNSUPPORTED: [&str; 3] = ["sparsity_config", "extra_config", "block_name_to_quantize"];

pub struct Quantization {
    /// Null if the model is not quantized.
    fields: Value,
    /// A format for the routed experts alone.
    expert_dtype: Option<String>,
}

enum Target {
    /// Every matrix of the layers.
    Linear,
    Experts,
    Named(Names),
}

impl Quantization {
    pub fn new(config: &Config, model_opt: Option<Value>) -> Self {
        let own = config.get("quantization_config|compression_config|quantization");
        let own = own.map(|(_, fields)| fields.clone()).unwrap_or_default();
        // ModelOpt may leave the config of the checkpoint that it started from as it was.
        let fields = match model_opt.filter(|_| own["quant_algo"].is_null()) {
            Some(file) => file.get("quantization").unwrap_or(&file).clone(),
            None => own,
        };
        Self { fields, expert_dtype: config.text("expert_dtype").map(String::from) }
    }

    pub fn is_none(&self) -> bool {
        self.fields.is_null()
    }

    pub fn has_8_bit_cache(&self) -> bool {
        let (algorithm, scheme) =
            (&self.fields["kv_cache_quant_algo"], &self.fields["kv_cache_scheme"]);
        algorithm == "FP8" || scheme == "FP8" || scheme["num_bits"] == 8
    }

    pub fn bytes(&self, matrices: &[Matrix]) -> anyhow::Result<f64> {
        let rules = self.rules().context("in its quantization config")?;
        let bits = |matrix: &Matrix| {
            let spellings = matrix.spellings();
            let applies = |target: &Target| match target {
                Target::Linear => !spellings.is_empty() && matrix.module != Module::Head,
                Target::Experts => matrix.is_expert(),
                Target::Named(names) => spellings.iter().any(|name| names.covers(name)),
            };
            rules
                .iter()
                .find(|(target, _)| applies(target))
                .map_or(UNQUANTIZED_BITS, |(_, bits)| *bits)
        };
        let bits: Vec<_> = matrices.iter().map(bits).collect();
        ensure!(
            self.is_none() || bits.iter().any(|bits| *bits != UNQUANTIZED_BITS),
            "its quantization config names none of its matrices"
        );
        Ok(matrices.iter().zip(bits).map(|(matrix, bits)| matrix.parameters * bits / 8.0).sum())
    }

    /// Bits for some matrices. The first rule that applies to a matrix counts.
    fn rules(&self) -> anyhow::Result<Vec<(Target, f64)>> {
        let fields = &self.fields;
        if self.is_none() {
            return Ok(Vec::new());
        }
        let is_set = |name: &&str| {
            fields[name].as_object().map_or(!fields[name].is_null(), |table| !table.is_empty())
        };
        if let Some(name) = UNSUPPORTED.into_iter().find(is_set) {
            bail!("the planner does not know {name}");
        }
        let method = fields["quant_method"].as_str().unwrap_or_default().to_lowercase();
        let mut rules = self.rules_by_layer()?;
        // What a second quantizer skips in an FP8 checkpoint is still FP8.
        if method != "fp8" || rules.is_empty() {
            rules.push((Target::Named(self.skipped()?), UNQUANTIZED_BITS));
        }
        match self.expert_dtype.as_deref() {
            None | Some("fp8") => {}
            Some("fp4") => rules.push((Target::Experts, MXFP4_BITS)),
            Some(other) => bail!("the planner does not know expert_dtype {other:?}"),
        }
        match (method.as_str(), fields["quant_algo"].as_str()) {
            ("mxfp4", _) => rules.push((Target::Experts, MXFP4_BITS)),
            ("compressed-tensors" | "compressed_tensors", _) => {
                rules.extend(self.rules_by_group()?)
            }
            ("" | "modelopt", Some("MIXED_PRECISION")) => {}
            (_, Some(_)) if method != "fp8" => {
                rules.push((Target::Linear, format::of_model_opt(fields)?))
            }
            _ => {
                let bits = format::of_method(&method, fields)?;
                if fields["lm_head"] == true {
                    rules.push((Target::Named(Names::new(["lm_head"])?), bits));
                }
                let listed = fields["modules_in_block_to_quantize"].as_array();
                let listed =
                    listed.map(|groups| Names::new(groups.iter().flat_map(texts))).transpose()?;
                rules.push((listed.map_or(Target::Linear, Target::Named), bits));
            }
        }
        Ok(rules)
    }

    fn skipped(&self) -> anyhow::Result<Names> {
        let mut patterns: Vec<String> =
            SKIPPED.iter().flat_map(|name| texts(&self.fields[name])).map(String::from).collect();
        // GPTQ's patterns start with "-:" to skip modules, or else give them other settings.
        for pattern in self.fields["dynamic"].as_object().into_iter().flat_map(|table| table.keys())
        {
            let skipped = pattern.strip_prefix("-:");
            patterns.push(format!(
                "re:{}",
                skipped
                    .with_context(|| format!("the planner does not know dynamic {pattern:?}"))?
            ));
        }
        Names::new(patterns.iter().map(String::as_str))
    }

    /// ModelOpt's mixed precision, which lists each module.
    fn rules_by_layer(&self) -> anyhow::Result<Vec<(Target, f64)>> {
        let mut modules = Vec::new();
        for (name, fields) in self.fields["quantized_layers"].as_object().into_iter().flatten() {
            modules.push((format::of_model_opt(fields)?, name.as_str()));
        }
        modules.sort_by(|a, b| a.0.total_cmp(&b.0));
        let rule = |alike: &[(f64, &str)]| {
            Ok((Target::Named(Names::new(alike.iter().map(|(_, name)| *name))?), alike[0].0))
        };
        modules.chunk_by(|a, b| a.0 == b.0).map(rule).collect()
    }

    /// The groups of compressed-tensors, where a name wins over the class `Linear`.
    fn rules_by_group(&self) -> anyhow::Result<Vec<(Target, f64)>> {
        let groups = self.fields["config_groups"].as_object().context("it has no config_groups")?;
        let (mut by_name, mut by_class) = (Vec::new(), Vec::new());
        for group in groups.values().filter(|group| !group["weights"].is_null()) {
            let bits = format::of_group(&group["weights"])?;
            by_name.push((Target::Named(Names::new(texts(&group["targets"]))?), bits));
            if texts(&group["targets"]).any(|target| target == "Linear") {
                by_class.push((Target::Linear, bits));
            }
        }
        by_name.append(&mut by_class);
        Ok(by_name)
    }
}

fn texts(list: &Value) -> impl Iterator<Item = &str> {
    list.as_array().into_iter().flatten().filter_map(Value::as_str)
}
