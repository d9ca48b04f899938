//! Whether a backend's weights and its KV cache fit its GPU.

use crate::{Fault, Found, Subject};

/// A rarer preemption touches no percentile that an SLO names.
const MOST_REQUESTS_PER_PREEMPTION: u64 = 1000;

/// What an engine counted over some span.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Preemptions {
    pub count: u64,
    /// The requests of that span, or 0 if they are not known.
    pub requests: u64,
    /// From 0 to 1.
    pub kv_usage_peak: Option<f64>,
}

pub(crate) fn placement(subject: &Subject) -> Found {
    let on_gpu = subject.state.on_gpu.filter(|share| *share < 1.0)?;
    let fault = match subject.label("gpu") {
        _ if on_gpu > 0.0 => Fault::SpilledToRam,
        Some(gpu) if ["none", "cpu"].iter().any(|it| gpu.eq_ignore_ascii_case(it)) => return None,
        _ => Fault::NoGpu,
    };
    Some((fault, format!("{}% of {} is in GPU memory.", (on_gpu * 100.0).floor(), subject.model)))
}

pub(crate) fn preemptions(subject: &Subject) -> Found {
    let Preemptions { count, requests, kv_usage_peak } = subject.preemptions?;
    if count == 0 || requests / count > MOST_REQUESTS_PER_PREEMPTION {
        return None;
    }
    let among = if requests > 0 { format!(" in {requests} requests") } else { String::new() };
    let peak = kv_usage_peak.map(|peak| format!(", and its KV use reached {:.0}%", peak * 100.0));
    let evidence = format!("It counted {count} preemptions{among}{}.", peak.unwrap_or_default());
    Some((Fault::Preemptions, evidence))
}
