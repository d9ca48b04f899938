use std::time::Duration;

use serde::Deserialize;

use crate::values::{count, size, spelt, timeout};

const MIB: u64 = 1 << 20;

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a [limits] table")]
pub struct Limits {
    #[serde(deserialize_with = "size")]
    pub max_body: u64,
    /// All bodies in memory together; see [`Self::buffered_bytes`].
    #[serde(deserialize_with = "some_size")]
    pub(crate) max_buffered: Option<u64>,
    #[serde(deserialize_with = "count::<1, _, _>")]
    pub max_connections: u32,
    #[serde(deserialize_with = "count::<1, _, _>")]
    pub max_nesting: u32,
    #[serde(deserialize_with = "count::<1, _, _>")]
    pub max_messages: u32,
    /// A reply that does not stream, or one event of a stream.
    #[serde(deserialize_with = "size")]
    pub max_reply: u64,
    #[serde(deserialize_with = "count::<0, _, _>")]
    pub max_queue: u32,
    #[serde(deserialize_with = "count::<1, _, _>")]
    pub max_attempts: u32,
    #[serde(deserialize_with = "count::<1, _, _>")]
    pub max_models: u32,
    /// For each model on each backend.
    #[serde(deserialize_with = "count::<1, _, _>")]
    pub max_prefix_blocks: u32,
    /// For a request's headers, again for its body, and for any pause in reading the reply.
    #[serde(deserialize_with = "timeout")]
    pub client_timeout: Duration,
    /// See the methods of these names.
    #[serde(deserialize_with = "some_timeout")]
    pub(crate) queue_timeout: Option<Duration>,
    #[serde(deserialize_with = "some_time")]
    pub(crate) max_hold: Option<Duration>,
    #[serde(deserialize_with = "timeout")]
    pub connect_timeout: Duration,
    /// How long after dispatch a stream's headers are held back, and how long it may be silent.
    #[serde(deserialize_with = "timeout")]
    pub keep_alive: Duration,
    #[serde(deserialize_with = "timeout")]
    pub first_token_timeout: Duration,
    #[serde(deserialize_with = "timeout")]
    pub stream_idle_timeout: Duration,
    #[serde(deserialize_with = "spelt")]
    pub drain_timeout: Duration,
}

impl Limits {
    pub fn buffered_bytes(&self) -> u64 {
        self.max_buffered.unwrap_or(self.max_body.saturating_mul(4).max(512 * MIB))
    }

    pub fn queue_timeout(&self) -> Duration {
        self.queue_timeout.unwrap_or(Duration::from_secs(60))
    }

    /// The same for batch work, which nobody waits for.
    pub fn batch_queue_timeout(&self) -> Duration {
        /// The completion window of OpenAI's Batch API.
        const DEFAULT: Duration = Duration::from_hours(24);
        self.queue_timeout.unwrap_or(DEFAULT)
    }

    /// How long an agent's turn may wait for KV memory. An operator who has set `queue_timeout`, and
    /// not this, expects no wait to be longer than that.
    pub fn max_hold(&self) -> Duration {
        /// With the queue and a prefill, that is under the five minutes that coding agents wait.
        const DEFAULT: Duration = Duration::from_secs(210);
        let within_queue_timeout = self.queue_timeout.map(|timeout| DEFAULT.min(timeout / 2));
        self.max_hold.or(within_queue_timeout).unwrap_or(DEFAULT)
    }
}

fn some_size<'de, D: serde::Deserializer<'de>>(input: D) -> Result<Option<u64>, D::Error> {
    size(input).map(Some)
}

pub(crate) fn some_timeout<'de, D: serde::Deserializer<'de>>(
    input: D,
) -> Result<Option<Duration>, D::Error> {
    timeout(input).map(Some)
}

fn some_time<'de, D: serde::Deserializer<'de>>(input: D) -> Result<Option<Duration>, D::Error> {
    spelt(input).map(Some)
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            max_body: 64 * MIB,
            max_buffered: None,
            max_connections: 32_768,
            max_nesting: 128,
            max_messages: 16_384,
            max_reply: 256 * MIB,
            max_queue: 16_384,
            max_attempts: 3,
            max_models: 1024,
            max_prefix_blocks: 65_536,
            client_timeout: Duration::from_secs(75),
            queue_timeout: None,
            max_hold: None,
            connect_timeout: Duration::from_secs(3),
            // Half the 60 s of silence that nginx and most cloud balancers allow.
            keep_alive: Duration::from_secs(30),
            first_token_timeout: Duration::from_secs(600),
            stream_idle_timeout: Duration::from_secs(120),
            drain_timeout: Duration::from_secs(300),
        }
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a [journal] table")]
pub struct JournalLimits {
    #[serde(deserialize_with = "timeout")]
    pub max_age: Duration,
    #[serde(deserialize_with = "size")]
    pub max_size: u64,
    #[serde(deserialize_with = "count::<1, _, _>")]
    pub max_pending: u32,
}

impl Default for JournalLimits {
    fn default() -> Self {
        Self {
            max_age: Duration::from_secs(30 * 86_400),
            max_size: 1024 * MIB,
            max_pending: 65_536,
        }
    }
}
