use bytes::Bytes;
use serde_json::Value;

/// A backend's HTTP interface, with its key and a timeout already applied.
pub trait Fetch: Sync {
    /// GETs `path`, or POSTs `json` to it.
    fn fetch(
        &self,
        path: &str,
        json: Option<Bytes>,
    ) -> impl Future<Output = Result<Page, ProbeError>> + Send;
}

#[derive(Clone, Debug)]
pub struct Page {
    pub status: u16,
    pub body: Bytes,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ProbeError {
    #[error("{0}")]
    Unreachable(String),
    #[error("{0} did not answer in time")]
    Timeout(String),
    #[error("{0} refused the key; set or correct the backend's api_key")]
    Unauthorized(String),
    #[error("{0} answered with status {1}")]
    Status(String, u16),
    #[error("it is asleep, and serves nothing until it is woken")]
    Asleep,
    #[error("it is asleep, and cannot be woken: {0}")]
    CannotWake(String),
    #[error("the gateway could not ask: {0}")]
    NotAsked(String),
    #[error("{0} did not hold what was expected")]
    Unexpected(String),
}

impl Page {
    /// Null unless this is a 200 with JSON.
    pub(crate) fn json(&self) -> Value {
        let json = (self.status == 200).then(|| serde_json::from_slice(&self.body).ok());
        json.flatten().unwrap_or_default()
    }
}

/// A page from a server that is ready. It may be a 404: not every build has every route.
pub(crate) async fn answer(server: &impl Fetch, path: &str) -> Result<Page, ProbeError> {
    let page = server.fetch(path, None).await?;
    match page.status {
        401 | 403 => Err(ProbeError::Unauthorized(path.into())),
        status @ (300..=399 | 500 | 502..) => Err(ProbeError::Status(path.into(), status)),
        _ => Ok(page),
    }
}

/// A page that the engine can do without: null if it is missing, late or hidden by a proxy.
pub(crate) async fn optional(server: &impl Fetch, path: &str) -> Value {
    server.fetch(path, None).await.map(|page| page.json()).unwrap_or_default()
}

pub(crate) fn positive(value: &Value) -> Option<u32> {
    value.as_u64().and_then(|number| u32::try_from(number).ok()).filter(|number| *number > 0)
}

/// Names end up in logs, metrics and terminals, so unprintable or very long ones are left out.
pub(crate) fn name(value: &Value) -> Option<String> {
    let is_plain =
        |text: &&str| (1..=256).contains(&text.len()) && !text.contains(char::is_control);
    value.as_str().filter(is_plain).map(str::to_owned)
}
