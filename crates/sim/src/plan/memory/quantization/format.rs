//! The bits that a weight takes in each format, with its share of the scales and zero points.

use anyhow::{Context, bail};
use serde_json::Value;

pub const UNQUANTIZED_BITS: f64 = 16.0;
/// An 8-bit scale for each 32 weights.
pub const MXFP4_BITS: f64 = 4.25;
const MXFP8_BITS: f64 = 8.25;
/// A 32-bit scale for each 64 weights.
const NF4_BITS: f64 = 4.5;
/// Those scales at 8 bits, with a 32-bit scale for each 256 of them.
const DOUBLE_NF4_BITS: f64 = 4.127;

pub fn of_method(method: &str, fields: &Value) -> anyhow::Result<f64> {
    Ok(match method {
        "fp8" | "fbgemm_fp8" => {
            let side =
                |at: usize| fields["weight_block_size"][at].as_f64().filter(|side| *side > 0.0);
            8.0 + side(0).zip(side(1)).map_or(0.0, |(rows, columns)| 32.0 / (rows * columns))
        }
        "mxfp8" => MXFP8_BITS,
        "awq" | "gptq" | "auto-round" => {
            let bits =
                bits(fields, "bits").or_else(|error| self::bits(fields, "w_bit").or(Err(error)))?;
            bits + for_each_group(fields, 16.0 + bits)
        }
        "bitsandbytes" if fields["load_in_8bit"] == true => 8.0,
        "bitsandbytes" if fields["bnb_4bit_use_double_quant"] == true => DOUBLE_NF4_BITS,
        "bitsandbytes" => NF4_BITS,
        "" => bail!("it has no quant_method"),
        _ => bail!("the planner does not know quant_method {method:?}"),
    })
}

pub fn of_model_opt(fields: &Value) -> anyhow::Result<f64> {
    let group =
        |usual: f64| fields["group_size"].as_f64().filter(|size| *size > 0.0).unwrap_or(usual);
    Ok(match fields["quant_algo"].as_str().unwrap_or_default() {
        "MXFP8" => MXFP8_BITS,
        name if name.ends_with("MXFP4") => MXFP4_BITS,
        name if name.contains("NVFP4") => 4.0 + 8.0 / group(16.0),
        name if ["FP8", "INT8", "W8A"].iter().any(|start| name.starts_with(start)) => 8.0,
        name if name.ends_with("_AWQ") => 4.0 + 16.0 / group(128.0),
        _ => bail!("the planner does not know quant_algo {}", fields["quant_algo"]),
    })
}

/// The `weights` of one of compressed-tensors' groups.
pub fn of_group(weights: &Value) -> anyhow::Result<f64> {
    let bits = bits(weights, "num_bits")?;
    let scale = if weights["type"] == "float" { 8.0 } else { 16.0 };
    let zero_point = if weights["symmetric"] == false { bits } else { 0.0 };
    Ok(bits + for_each_group(weights, scale + zero_point))
}

fn bits(fields: &Value, name: &str) -> anyhow::Result<f64> {
    let bits = fields[name].as_f64().filter(|bits| (1.0..=16.0).contains(bits));
    bits.with_context(|| format!("{name} is not a number from 1 to 16"))
}

/// A weight's share of `bits` for each group. A scale for a whole row comes to nothing.
fn for_each_group(fields: &Value, bits: f64) -> f64 {
    fields["group_size"].as_f64().filter(|size| *size > 0.0).map_or(0.0, |size| bits / size)
}
