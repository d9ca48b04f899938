//! Embeddings: each input costs a prefill, and equal inputs get equal unit vectors.

use base64::prelude::{BASE64_STANDARD, Engine as _};
use http::StatusCode;
use serde_json::{Value, json};

use super::SharedState;
use crate::call::{Call, Texts};
use crate::face::{Page, json_page};
use crate::fault::Fault;
use crate::model::Request;
use crate::tokens;

const MAX_INPUTS: usize = 256;
const DEFAULT_DIMENSIONS: usize = 64;
const MAX_DIMENSIONS: usize = 4_096;

pub(super) async fn answer(shared: &SharedState, call: &Call) -> Result<Page, Fault> {
    let model = shared.face.resolve_model(call)?;
    let inputs = call.input.as_ref().map(Texts::as_slice).unwrap_or_default();
    let dimensions = call.dimensions.unwrap_or(DEFAULT_DIMENSIONS);
    for (param, size, most) in
        [("input", inputs.len(), MAX_INPUTS), ("dimensions", dimensions, MAX_DIMENSIONS)]
    {
        if !(1..=most).contains(&size) {
            return Err(Fault::invalid(param, format!("'{param}' must number from 1 to {most}")));
        }
    }
    let encode: fn(Vec<f32>) -> Value = match call.encoding_format.as_deref() {
        None | Some("float") => Value::from,
        Some("base64") => as_base64,
        Some(_) => {
            let message = "'encoding_format' must be float or base64";
            return Err(Fault::invalid("encoding_format", message));
        }
    };

    let mut total_tokens = 0;
    let mut pending = Vec::new();
    for input in inputs {
        let prompt = shared.face.fit(input.tokens())?;
        total_tokens += prompt.len();
        // The step model's one output token stands for the pooling step, and needs room.
        let handle = shared.pacer.submit(Request {
            id: shared.next_request_id(),
            prompt_tokens: (prompt.len() as u32).min(shared.context - 1),
            output_tokens: 1,
            block_hashes: Vec::new(),
        })?;
        pending.push((handle, tokens::digest(0, &prompt)));
    }
    let mut data = Vec::new();
    for (index, (mut handle, seed)) in pending.into_iter().enumerate() {
        handle.reach(1).await;
        let embedding = encode(unit_vector(seed, dimensions));
        data.push(json!({"object": "embedding", "embedding": embedding, "index": index}));
    }
    let usage = json!({"prompt_tokens": total_tokens, "total_tokens": total_tokens});
    let body = json!({"object": "list", "data": data, "model": model, "usage": usage});
    Ok(json_page(StatusCode::OK, &body))
}

fn unit_vector(seed: u64, dimensions: usize) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let vector: Vec<f32> = (0..dimensions).map(|_| rng.f32() - 0.5).collect();
    let length = vector.iter().map(|x| x * x).sum::<f32>().sqrt().max(f32::MIN_POSITIVE);
    vector.into_iter().map(|x| x / length).collect()
}

fn as_base64(vector: Vec<f32>) -> Value {
    let bytes: Vec<u8> = vector.into_iter().flat_map(f32::to_le_bytes).collect();
    BASE64_STANDARD.encode(bytes).into()
}
