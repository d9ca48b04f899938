//! A model's `defaults`, `caps` and `remove`.

use tailwise_core::Parameters;
use toml::{Table, Value};

/// Parameters that a config may not change, as the gateway reads them to route a request and to
/// follow its reply.
const FIXED: [&str; 12] = [
    "model",
    "messages",
    "input",
    "prompt",
    "system",
    "instructions",
    "tools",
    "stream",
    "stream_options",
    "cache_salt",
    "previous_response_id",
    "background",
];

/// On failure, returns the offending key and how to fix it.
pub(crate) fn validate(
    defaults: Table,
    caps: Table,
    removed: Vec<String>,
) -> Result<Parameters, (&'static str, String)> {
    let mut parameters = Parameters { removed, ..Parameters::default() };
    for name in &parameters.removed {
        check_name(name, &["n"]).map_err(|fix| ("remove", fix))?;
    }
    for (name, value) in caps {
        let most = check_name(&name, &[]).and_then(|()| number(&name, &value));
        parameters.caps.push((name, most.map_err(|fix| ("caps", fix))?));
    }
    for (name, value) in defaults {
        let json = default(&name, &value, &parameters).map_err(|fix| ("defaults", fix))?;
        parameters.defaults.push((name, json));
    }
    Ok(parameters)
}

fn check_name(name: &str, also_fixed: &[&str]) -> Result<(), String> {
    if FIXED.iter().chain(also_fixed).any(|fixed| *fixed == name) {
        Err(format!("routing depends on {name:?}, so it stays as the client sent it; leave it out"))
    } else if name.is_empty() || name != name.to_lowercase() {
        Err(format!("write {name:?} as the API spells it, in lower case"))
    } else {
        Ok(())
    }
}

fn default(name: &str, value: &Value, parameters: &Parameters) -> Result<String, String> {
    check_name(name, &["n"])?;
    let cap = parameters.caps.iter().find(|(capped, _)| capped == name);
    if cap.is_some() || Parameters::OUTPUT_LIMITS.contains(&name) {
        let number = number(name, value)?;
        if let Some((_, most)) = cap.filter(|(_, most)| number > *most) {
            return Err(format!("{name} is over its cap of {most}; lower it"));
        }
    }
    serde_json::to_string(value).map_err(|error| format!("{name}: {error}"))
}

fn number(name: &str, value: &Value) -> Result<f64, String> {
    let is_count = name == "n" || Parameters::OUTPUT_LIMITS.contains(&name);
    match *value {
        Value::Integer(number) if number > 0 || !is_count => Ok(number as f64),
        Value::Float(number) if number.is_finite() && !is_count => Ok(number),
        _ if is_count => Err(format!("write {name} as a whole number above 0, without quotes")),
        _ => Err(format!("write {name} as a number, without quotes")),
    }
}
