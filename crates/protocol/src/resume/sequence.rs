//! The numbers of a Responses stream's events, which the gateway's own events must go on from.

use bytes::Bytes;
use tailwise_core::Endpoint;

use crate::json::Json;
use crate::sse;

/// The `sequence_number` that comes next. The other APIs have none.
#[derive(Clone, Copy, Debug, Default)]
pub struct SequenceNumber(pub(crate) u64);

impl SequenceNumber {
    /// Takes whole events that a backend wrote, and that the client gets.
    pub fn follow(&mut self, endpoint: Endpoint, events: &[u8]) {
        if endpoint != Endpoint::Responses {
            return;
        }
        let numbers = sse::each_data(events)
            .filter_map(|data| Json::object(&data)?.get("sequence_number")?.count());
        self.0 = numbers.last().map_or(self.0, |last| u64::from(last) + 1);
    }

    /// Numbers the events of an error, as `to_event` writes them: each object on one line.
    pub fn add_to(self, endpoint: Endpoint, events: Bytes) -> Bytes {
        const OPENING: &str = "\ndata: {";
        if endpoint != Endpoint::Responses {
            return events;
        }
        let events = String::from_utf8_lossy(&events);
        let mut parts = events.split(OPENING);
        let mut numbered = parts.next().unwrap_or_default().to_owned();
        for (rest, number) in parts.zip(self.0..) {
            numbered += &format!("{OPENING}\"sequence_number\":{number},{rest}");
        }
        numbered.into()
    }
}
