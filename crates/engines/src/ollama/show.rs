//! What `/api/show` tells of a model, loaded or not.

use serde_json::{Value, json};
use xxhash_rust::xxh3::xxh3_64;

use crate::fetch::name;
use crate::{Fetch, ModelFacts, ProbeError, sampling};

/// The parameters that a model is loaded with. The others apply to each request.
const LOAD_PARAMETERS: [&str; 6] =
    ["num_ctx", "num_batch", "num_gpu", "num_thread", "main_gpu", "use_mmap"];
/// Its OpenAI routes set these to 1 if a request does not, whatever the Modelfile says.
const RESET_TO_ONE: [&str; 2] = ["temperature", "top_p"];

/// Ollama reads the head of the weights file for this, which takes a tenth of a second or more.
pub(super) async fn describe(
    server: &impl Fetch,
    model: &mut ModelFacts,
) -> Result<(), ProbeError> {
    let request = json!({"model": model.id}).to_string();
    let page = server.fetch("/api/show", Some(request.into())).await?.json();
    let lines = |key: &str| page[key].as_str().unwrap_or_default().lines();
    let parameter = |key: &str| values(lines("parameters"), key);
    let files: Vec<_> =
        ["FROM", "ADAPTER"].iter().flat_map(|key| values(lines("modelfile"), key)).collect();

    let settings = LOAD_PARAMETERS.map(parameter);
    let own = || hash(json!(model.id));
    model.runner = Some(if files.is_empty() { own() } else { hash(json!([files, settings])) });
    if page.is_null() {
        return Ok(());
    }
    model.weights.parameters = page["model_info"]["general.parameter_count"].as_u64();
    model.weights.digest =
        files.first().and_then(|file| name(&file.rsplit_once("sha256-")?.1.into()));
    let prompt = ["template", "system", "messages", "renderer"].map(|key| &page[key]);
    model.template = page["template"].is_string().then(|| hash(json!(prompt)));
    let mut defaults = sampling::from_numbers(|key| parameter(key).first()?.parse().ok());
    defaults.0.extend(RESET_TO_ONE.map(|key| (key.into(), "1".into())));
    let mut stops = parameter("stop");
    stops.sort_unstable();
    defaults.0.extend(name(&stops.join(" ").into()).map(|stops| ("stop".into(), stops)));
    model.sampling = Some(defaults);
    Ok(())
}

/// Takes over what [`describe`] found for the same manifest.
pub(super) fn copy(from: &ModelFacts, model: &mut ModelFacts) {
    (model.runner, model.template) = (from.runner, from.template);
    (model.weights, model.sampling) = (from.weights.clone(), from.sampling.clone());
}

/// The rest of each line that starts with the word `key`.
fn values<'a>(lines: impl Iterator<Item = &'a str>, key: &str) -> Vec<&'a str> {
    let pairs = lines.filter_map(|line| line.split_once(' '));
    pairs.filter(|(word, _)| *word == key).map(|(_, rest)| rest.trim()).collect()
}

fn hash(value: Value) -> u64 {
    xxh3_64(value.to_string().as_bytes())
}
