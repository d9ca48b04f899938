//! The times at which an open loop sends.

use std::time::{Duration, Instant};

use tokio::sync::mpsc;

const MAX_DUE: usize = 1024;

/// Yields each time when it comes, or later if the reader is behind.
/// A thread keeps the time, because tokio's timers are up to a millisecond late.
pub fn schedule(count: u64, per_second: u32) -> mpsc::Receiver<Instant> {
    let (sender, receiver) = mpsc::channel(MAX_DUE);
    std::thread::spawn(move || {
        let start = Instant::now();
        for index in 0..count {
            let due = start + Duration::from_secs(index) / per_second.max(1);
            std::thread::sleep(due.saturating_duration_since(Instant::now()));
            if sender.blocking_send(due).is_err() {
                return;
            }
        }
    });
    receiver
}
