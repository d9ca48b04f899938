//! `[tracing]`

use std::collections::BTreeMap;

use http::{HeaderMap, HeaderName, HeaderValue};
use serde::Deserialize;

use crate::error::Problem;
use crate::experiment::fraction;
use crate::files::Files;
use crate::values::spelt;
use crate::{Backend, BackendUrl, Secret, file, is_name, tls, validate};

#[derive(Clone, Debug)]
pub struct Tracing {
    pub collector: Backend,
    pub headers: HeaderMap,
    pub service_name: String,
    /// The share that is traced of the requests that come without a `traceparent`.
    pub sample: f64,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [tracing] table")]
pub(crate) struct Written {
    #[serde(deserialize_with = "spelt")]
    otlp: BackendUrl,
    #[serde(default)]
    headers: BTreeMap<String, Header>,
    tls: Option<tls::Backend>,
    service_name: Option<String>,
    #[serde(default, deserialize_with = "fraction")]
    sample: Option<f64>,
}

#[derive(Deserialize)]
struct Header(#[serde(deserialize_with = "file::spelt_secret")] String);

pub(crate) fn validate(written: Written, files: &Files) -> Result<Tracing, Problem> {
    let Written { mut otlp, tls, service_name, sample, .. } = written;
    otlp.base_path = otlp.base_path.trim_end_matches("/v1/traces").into();
    let collector = file::Backend { tls, ..file::Backend::at(otlp) };
    let collector = validate::backend("collector".into(), collector, files)
        .map_err(|problem| Problem::new(&["tracing", "tls"], problem.fix))?;
    let mut headers = HeaderMap::new();
    for (name, Header(value)) in written.headers {
        let at = |fix: String| Problem::new(&["tracing", "headers", &name], fix);
        let value = Secret::resolve(&value, files).map_err(at)?;
        let header =
            HeaderName::try_from(&name).ok().zip(HeaderValue::from_str(value.expose()).ok());
        let (name, mut value) = header.ok_or_else(|| at("this is no header's name".into()))?;
        value.set_sensitive(true);
        headers.try_insert(name, value).map_err(|_| at("there are too many headers".into()))?;
    }
    let service_name = service_name.unwrap_or_else(|| "tailwise".into());
    if !is_name(&service_name) {
        return Err(Problem::new(&["tracing", "service_name"], "write a short, printable name"));
    }
    Ok(Tracing { collector, headers, service_name, sample: sample.unwrap_or(1.0) })
}
