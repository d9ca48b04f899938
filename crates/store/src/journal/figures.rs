//! Reads what reports need of millions of records: fewer columns, on several threads.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, sync_channel};
use std::thread::JoinHandle;

use rusqlite::Row;
use tailwise_core::{Endpoint, Labels, Outcome, Record, Slo};

use super::cells::{Cells, JsonLabels, Micros, Name};
use super::{Query, Reader, blob};
use crate::Error;

const ROWS_PER_READ: i64 = 512;
const MAX_THREADS: usize = 3;
pub(super) const SELECT: &str = "SELECT seq, arrived_at_us, tenant, model, backend, engine, labels, arm, \
    endpoint, streamed, outcome, status, resumes, failed_backend, failed_engine, failed_for_us, \
    concurrency, predicted_prompt_tokens, predicted_cached_tokens, predicted_ttft_us, slots, \
    running, on_gpu, prefix_cache, weights, \
    conversation, empty, malformed, looped, prompt_bytes, \
    tenant_queued_us, dispatched_after_us, ttft_us, tpot_us, e2e_us, prompt_tokens, \
    prompt_tokens_estimated, cached_tokens, output_tokens, output_tokens_estimated, \
    deadline_tokens, kv_usage, preemptions, slo_ttft_us, slo_ttft_per_1k_tokens_us, slo_tpot_us, \
    slo_e2e_us, slo_percentile, verdict, key, user, translated, cost, cost_per_hour, gpu_time_us, \
    batch, gaps_total_us, gaps FROM requests";

/// Records are contiguous, not boxed, as scattered memory is slow to pass between cores.
type Batch = Result<Vec<Record>, Error>;

/// Records with only the columns above, the last written first. It ends after its first error.
pub struct Figures {
    /// The threads take batches in turn.
    batches: Vec<(Receiver<Batch>, JoinHandle<()>)>,
    turn: usize,
    batch: std::vec::IntoIter<Record>,
}

impl Figures {
    pub(super) fn start(of: &Reader, (first, last): (i64, i64), query: Query) -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let threads = if last - first < 64 * ROWS_PER_READ { 1 } else { cores.min(MAX_THREADS) };
        let spawn = |nth: usize| {
            let (sender, receiver) = sync_channel(2);
            let (data_dir, met_damage) = (of.data_dir.clone(), of.met_damage.clone());
            let thread = std::thread::spawn(move || {
                let mut reader = match Reader::open(&data_dir) {
                    Ok(reader) => reader,
                    Err(error) => return drop(sender.send(Err(error))),
                };
                reader.met_damage = met_damage;
                let mut below = Some(last - nth as i64 * ROWS_PER_READ);
                while let Some(top) = below.filter(|top| *top >= first) {
                    let bottom = top.saturating_sub(ROWS_PER_READ - 1).max(first);
                    if sender.send(read(&reader, bottom, top, query)).is_err() {
                        return;
                    }
                    below = top.checked_sub(threads as i64 * ROWS_PER_READ);
                }
            });
            (receiver, thread)
        };
        Self { batches: (0..threads).map(spawn).collect(), turn: 0, batch: Default::default() }
    }
}

impl Iterator for Figures {
    type Item = Result<Box<Record>, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        while self.batch.len() == 0 {
            let Ok(received) = self.batches.get(self.turn)?.0.recv() else {
                // A thread that died must not pass for the end of the journal.
                let (_, thread) = std::mem::take(&mut self.batches).swap_remove(self.turn);
                thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
                return None;
            };
            self.turn = (self.turn + 1) % self.batches.len();
            match received {
                Ok(batch) => self.batch = batch.into_iter(),
                Err(error) => {
                    self.batches.clear();
                    return Some(Err(error));
                }
            }
        }
        self.batch.next_back().map(|record| Ok(Box::new(record)))
    }
}

fn read(reader: &Reader, first: i64, last: i64, query: Query) -> Batch {
    // Its own `Arc`, as all threads would contend for the reference count of the default one.
    let mut shared = Shared { id: "".into(), ..Shared::default() };
    let mut records = Vec::with_capacity(ROWS_PER_READ as usize);
    let mut take = |row: &Row| shared.decode(row).map(|record| records.push(record));
    let mut remaining = Some(first);
    while let Some(first) = remaining {
        remaining = reader.some_rows(SELECT, query, (first, last), &mut take)?;
    }
    Ok(records)
}

/// One copy of each name in a batch.
#[derive(Default)]
pub(super) struct Shared {
    id: Arc<str>,
    names: foldhash::HashSet<Arc<str>>,
    labels: foldhash::HashMap<Arc<str>, Arc<Labels>>,
}

impl Shared {
    pub fn name(&mut self, cells: &mut Cells<'_>) -> rusqlite::Result<Option<Arc<str>>> {
        let Some(text) = cells.text()? else { return Ok(None) };
        Ok(Some(self.names.get(text).cloned().unwrap_or_else(|| {
            let name: Arc<str> = text.into();
            self.names.insert(name.clone());
            name
        })))
    }

    fn labels(&mut self, cells: &mut Cells<'_>) -> rusqlite::Result<Option<Arc<Labels>>> {
        let Some(text) = cells.text()? else { return Ok(None) };
        if let Some(labels) = self.labels.get(text) {
            return Ok(Some(labels.clone()));
        }
        let labels = Arc::new(cells.again::<JsonLabels>()?.0);
        self.labels.insert(text.into(), labels.clone());
        Ok(Some(labels))
    }

    pub fn decode(&mut self, row: &Row) -> rusqlite::Result<Record> {
        let cells = &mut Cells::after_first(row);
        let arrived_at = std::time::UNIX_EPOCH + cells.next::<Micros>()?.0;
        let mut record = Record::new(self.id.clone(), arrived_at, Endpoint::Chat, Slo::default());
        record.tenant = self.name(cells)?;
        record.model = self.name(cells)?;
        record.backend = self.name(cells)?;
        record.engine = cells.optional_name()?;
        record.labels = self.labels(cells)?;
        record.arm = self.name(cells)?;
        record.endpoint = cells.next::<Name<_>>()?.0;
        record.streamed = cells.next()?;
        record.outcome = cells.next::<Name<_>>()?.0;
        record.status = cells.next()?;
        record.resumes = cells.next()?;
        record.failover = cells.failover()?;
        record.concurrency = cells.next()?;
        record.prediction = cells.prediction()?;
        record.engine_state.slots = cells.next()?;
        record.engine_state.running = cells.next()?;
        record.engine_state.on_gpu = cells.next()?;
        record.engine_state.prefix_cache = cells.next()?;
        record.engine_state.weights = cells.next::<Option<i64>>()?.map(i64::cast_unsigned);
        record.conversation = cells.next::<Option<i64>>()?.map(i64::cast_unsigned);
        record.quality.empty = cells.next()?;
        record.quality.malformed = cells.next()?;
        record.quality.looped = cells.next()?;
        record.quality.prompt_bytes = cells.next()?;
        record.tenant_queued = cells.next::<Micros>()?.0;
        record.dispatched_after = cells.optional_duration()?;
        record.ttft = cells.optional_duration()?;
        record.tpot = cells.optional_duration()?;
        record.e2e = cells.next::<Micros>()?.0;
        record.prompt_tokens = cells.token_count()?;
        record.cached_tokens = cells.next()?;
        record.output_tokens = cells.token_count()?;
        record.deadline_tokens = cells.next()?;
        record.engine_state.kv_usage = cells.next()?;
        record.engine_state.preemptions = cells.next()?;
        record.slo.ttft = cells.optional_duration()?;
        record.slo.ttft_per_1k_tokens = cells.next::<Micros>()?.0;
        record.slo.tpot = cells.optional_duration()?;
        record.slo.e2e = cells.optional_duration()?;
        record.slo.percentile = cells.next()?;
        record.verdict = cells.next::<Name<_>>()?.0;
        record.key = self.name(cells)?;
        record.user = self.name(cells)?;
        record.translated = cells.next()?;
        record.cost = cells.next()?;
        record.cost_per_hour = cells.next()?;
        record.gpu_time = cells.optional_duration()?;
        record.batch = cells.next()?;
        let Micros(total) = cells.next()?;
        record.gaps = cells.blob(|bytes| blob::decode_gaps(bytes, total))?;
        // Earlier releases stored other verdicts for these, from the same times and targets.
        if !(record.streamed && record.outcome == Outcome::Ok) {
            record.verdict = record.slo.judge(&record);
        }
        Ok(record)
    }
}
