//! OpenTelemetry traces: their context, and sending them as OTLP over HTTP.

mod spans;

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue, Method};
use parking_lot::Mutex;
use tailwise_config::{Config, Tracing};
use tailwise_core::Record;
use tailwise_engines::client::{self, Client};
use tokio::time::timeout;

use crate::snapshot::Current;

const TRACEPARENT: &str = "traceparent";
const MAX_WAITING: usize = 8192;
/// The longest `Retry-After` that is obeyed.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
const BATCH: usize = 256;
const PERIOD: Duration = Duration::from_secs(1);
/// For all the batches of one period.
const SEND_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_ANSWER_BYTES: u64 = 1 << 20;

/// One request's place in a trace.
#[derive(Clone, Copy)]
pub(crate) struct Trace {
    id: u128,
    span: u64,
    parent: Option<u64>,
    pub is_sampled: bool,
}

impl Trace {
    /// Goes on with the client's trace, and keeps to its choice of whether to sample.
    pub fn of(headers: &HeaderMap, settings: &Tracing) -> Self {
        let span = fastrand::u64(1..);
        let given =
            headers.get(TRACEPARENT).and_then(|text| Self::parse(text.to_str().ok()?, span));
        given.unwrap_or_else(|| {
            let is_sampled = fastrand::f64() < settings.sample;
            Self { id: fastrand::u128(1..), span, parent: None, is_sampled }
        })
    }

    /// Makes the engine's spans children of this request's.
    pub fn pass_on(&self, headers: &mut HeaderMap) {
        let text =
            format!("00-{:032x}-{:016x}-{:02x}", self.id, self.span, u8::from(self.is_sampled));
        if let Ok(value) = HeaderValue::try_from(text) {
            headers.insert(TRACEPARENT, value);
        }
        if self.parent.is_none() {
            headers.remove("tracestate");
        }
    }

    fn parse(text: &str, span: u64) -> Option<Self> {
        let mut fields = text.split('-');
        let mut number = |digits: usize| {
            let is_hex = |byte: u8| matches!(byte, b'0'..=b'9' | b'a'..=b'f');
            let field =
                fields.next().filter(|field| field.len() == digits && field.bytes().all(is_hex))?;
            u128::from_str_radix(field, 16).ok()
        };
        let (version, id, parent, flags) = (number(2)?, number(32)?, number(16)?, number(2)?);
        // Only a later version may have more fields.
        let is_known = version != 0xff && (version > 0 || fields.next().is_none());
        let trace = Self { id, span, parent: Some(parent as u64), is_sampled: flags & 1 == 1 };
        (is_known && id != 0 && parent != 0).then_some(trace)
    }
}

#[derive(Default)]
pub(crate) struct Traces {
    waiting: Mutex<Vec<(Trace, Record)>>,
    /// Held while sending, so that the last flush waits for the one before.
    sending: tokio::sync::Mutex<()>,
    is_failing: AtomicBool,
    paused_until: Mutex<Option<Instant>>,
    pub dropped: AtomicU64,
}

struct Unsent {
    cause: String,
    /// Set if OTLP says to try again.
    retry_after: Option<Duration>,
}

impl From<String> for Unsent {
    fn from(cause: String) -> Self {
        Self { cause, retry_after: None }
    }
}

impl Traces {
    pub(super) fn add(&self, trace: Trace, record: &Record) {
        let mut record = record.clone();
        record.prefix_hashes = Vec::new();
        let mut waiting = self.waiting.lock();
        if waiting.len() < MAX_WAITING {
            waiting.push((trace, record));
        } else {
            self.dropped.fetch_add(1, Ordering::Relaxed);
        }
    }

    pub async fn keep_sending(&self, current: Current) {
        loop {
            tokio::time::sleep(PERIOD).await;
            if self.paused_until.lock().is_none_or(|until| until <= Instant::now()) {
                self.flush(&current.load_full().config).await;
            }
        }
    }

    /// What the collector cannot take now waits for the next flush. What it will not is dropped,
    /// and counted.
    pub async fn flush(&self, config: &Config) {
        let _alone = self.sending.lock().await;
        let waiting = std::mem::take(&mut *self.waiting.lock());
        let Some(settings) = config.tracing.as_ref().filter(|_| !waiting.is_empty()) else {
            return;
        };
        let collector = Client::new(&settings.collector, config.limits.connect_timeout);
        let mut unsent = waiting.len();
        let sending = async {
            for batch in waiting.chunks(BATCH) {
                send(&collector, settings, batch.to_vec()).await?;
                unsent -= batch.len();
            }
            Ok(())
        };
        let sent = timeout(SEND_TIMEOUT, sending).await;
        let sent =
            sent.unwrap_or_else(|_| Err(format!("no answer within {SEND_TIMEOUT:?}").into()));
        match &sent {
            Err(Unsent { retry_after: Some(pause), .. }) => {
                *self.paused_until.lock() = Some(Instant::now() + LONGEST_PAUSE.min(*pause));
                let taken = waiting.len() - unsent;
                for (trace, record) in &waiting[taken..] {
                    self.add(*trace, record);
                }
            }
            _ => _ = self.dropped.fetch_add(unsent as u64, Ordering::Relaxed),
        }
        if let (false, Err(Unsent { cause, .. })) =
            (self.is_failing.swap(sent.is_err(), Ordering::Relaxed), sent)
        {
            tracing::warn!(cause, "the collector (tracing.otlp) takes no traces");
        }
    }
}

async fn send(
    collector: &Client,
    settings: &Tracing,
    batch: Vec<(Trace, Record)>,
) -> Result<(), Unsent> {
    let service = settings.service_name.clone();
    let body = tokio::task::spawn_blocking(move || spans::export(&service, &batch).to_string());
    let body = vec![body.await.map_err(|error| error.to_string())?.into()];
    let mut headers = settings.headers.clone();
    headers.insert(CONTENT_TYPE, client::JSON);
    let answer = collector.send(Method::POST, "/v1/traces", &headers, body).await;
    let answer =
        answer.map_err(|error| format!("{error}; it must speak OTLP over HTTP, not gRPC"))?;
    let status = answer.status();
    let retry_after = matches!(status.as_u16(), 429 | 502..=504)
        .then(|| client::retry_after(answer.headers()).unwrap_or_default());
    let _ = answer.into_body().read_whole(MAX_ANSWER_BYTES).await;
    let cause = format!("it answered with status {status}");
    status.is_success().then_some(()).ok_or(Unsent { cause, retry_after })
}
