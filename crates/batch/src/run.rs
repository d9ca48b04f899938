//! Keeps requests open until every line has its answer, or no more can get one.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use anyhow::bail;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};

use crate::Settings;
use crate::blame::{Blame, Fault};
use crate::exchange::{Gateway, Outcome, Reply};
use crate::input::{Input, Job};
use crate::output::{Answer, Output};
use crate::progress::{Progress, Summary};
use crate::request::Problem;
use crate::spool::{Span, Spool};
use crate::window::{PAUSE, Window};

/// No request is opened while the open ones' bodies have this many bytes. It is an eighth of the
/// gateway's default `max_buffered`, which leaves the rest to other traffic.
const MAX_OPEN_BYTES: usize = 64 << 20;
/// How long to try an address that has never answered. It is more often wrong than restarting.
const FIRST_CONTACT: Duration = Duration::from_secs(10);

pub(crate) struct Run {
    gateway: Arc<Gateway>,
    retry_for: Duration,
    spool: Spool,
    output: Output,
    progress: Progress,
    window: Window,
    blame: Blame,
    lines: usize,
    refusals: Vec<Span>,
    /// A line that is to be sent again goes to the back, so that it cannot hold up the others.
    queue: VecDeque<Job>,
    open: JoinSet<(Job, Outcome)>,
    open_bytes: usize,
    /// Lines that were denied before any had succeeded, and what the first was told.
    denied: Vec<Job>,
    denial: Option<String>,
    has_made_contact: bool,
    /// Since when requests have failed with none answered, and the latest cause.
    failing: Option<(Instant, String)>,
    stopped: Option<String>,
}

impl Run {
    pub fn new(input: Input, output: Output, settings: &Settings) -> Self {
        let Input { spool, lines, jobs, refusals } = input;
        Self {
            gateway: Arc::new(Gateway::new(settings)),
            retry_for: settings.retry_for,
            progress: Progress::new(lines, output.succeeded + output.failed),
            window: Window::new(settings.concurrency.get().into(), Instant::now()),
            blame: Blame::new(lines, jobs.len(), output.succeeded),
            spool,
            output,
            lines,
            refusals,
            queue: jobs.into(),
            open: JoinSet::new(),
            open_bytes: 0,
            denied: Vec::new(),
            denial: None,
            has_made_contact: false,
            failing: None,
            stopped: None,
        }
    }

    pub async fn finish(mut self) -> (Summary, anyhow::Result<()>) {
        let earlier = self.output.succeeded + self.output.failed;
        let result = self.answer_all().await.and(self.output.sync());
        let Output { succeeded, failed, .. } = self.output;
        let elapsed = self.progress.finish();
        (Summary { lines: self.lines, succeeded, failed, earlier, elapsed }, result)
    }

    async fn answer_all(&mut self) -> anyhow::Result<()> {
        for refusal in std::mem::take(&mut self.refusals) {
            self.output.append(&self.spool.read(refusal)?, true)?;
        }
        while !self.queue.is_empty() || !self.open.is_empty() {
            self.progress.show(self.output.succeeded, self.output.failed);
            // Open requests are waited for in any case, since they may have been paid for.
            let reason_to_stop = self.reason_to_stop();
            match &reason_to_stop {
                None => self.fill_window()?,
                Some(reason) if self.open.is_empty() => bail!("{reason}"),
                Some(_) => {}
            }
            let grows_at = self.window.grows_at().filter(|_| reason_to_stop.is_none());
            tokio::select! {
                Some(ended) = self.open.join_next() => {
                    let (job, outcome) = ended?;
                    self.open_bytes -= job.body.length;
                    self.settle(job, outcome)?;
                }
                () = sleep_until(grows_at.unwrap_or_else(Instant::now)), if grows_at.is_some() => {
                    self.window.grow(Instant::now());
                }
            }
        }
        match &self.denial {
            Some(denial) => {
                bail!("no line has succeeded, so check the model, the key and --url: {denial}")
            }
            None => Ok(()),
        }
    }

    fn reason_to_stop(&self) -> Option<String> {
        self.stopped.clone().or_else(|| {
            let (since, cause) = self.failing.as_ref()?;
            let (limit, fix) = match self.has_made_contact {
                true => (self.retry_for, "--retry-for"),
                false => (self.retry_for.min(FIRST_CONTACT), "is a gateway at --url?"),
            };
            (since.elapsed() >= limit).then(|| format!("no answer for {limit:?} ({fix}): {cause}"))
        })
    }

    fn fill_window(&mut self) -> anyhow::Result<()> {
        while self.open.len() < self.window.size()
            && self.open_bytes < MAX_OPEN_BYTES
            && let Some(job) = self.queue.pop_front()
        {
            let (gateway, body) = (self.gateway.clone(), self.spool.read(job.body)?);
            self.open_bytes += job.body.length;
            self.open.spawn(async move {
                let outcome = gateway.send(job.endpoint, body.into()).await;
                if let Outcome::Faulted(..) = outcome {
                    // So that one brief fault does not use up all of a line's attempts.
                    sleep(PAUSE).await;
                }
                (job, outcome)
            });
        }
        Ok(())
    }

    fn settle(&mut self, mut job: Job, outcome: Outcome) -> anyhow::Result<()> {
        self.has_made_contact |= !matches!(outcome, Outcome::Unreachable(_));
        match outcome {
            Outcome::Succeeded(reply) => {
                self.answer(&job, &reply, None)?;
                self.queue.extend(std::mem::take(&mut self.denied));
                self.denial = None;
            }
            Outcome::Denied(_, problem) if !self.blame.has_worked() => {
                self.denial.get_or_insert(format!("line {}: {}", job.line, problem.message));
                self.denied.push(job);
            }
            Outcome::Rejected(reply, problem) | Outcome::Denied(reply, problem) => {
                self.answer(&job, &reply, Some(&problem))?;
            }
            Outcome::Faulted(reply, problem) => {
                let cause = format!("line {}: {}", job.line, problem.message);
                match self.blame.fault(&mut job.faults) {
                    Fault::OfLine => self.answer(&job, &reply, Some(&problem))?,
                    Fault::OfFleet => self.back_off(job, cause, None),
                    Fault::Unclear => self.retry(job, cause),
                }
            }
            Outcome::Busy { cause, retry_after } => self.back_off(job, cause, retry_after),
            Outcome::Unreachable(cause) => self.back_off(job, cause, None),
            Outcome::Stopped(cause) => {
                if self.stopped.is_none() && !self.open.is_empty() {
                    self.progress.say(&format!("Stopping once the open requests end: {cause}"));
                }
                self.stopped.get_or_insert(cause);
                self.queue.push_back(job);
            }
        }
        Ok(())
    }

    fn answer(
        &mut self,
        job: &Job,
        reply: &Reply,
        problem: Option<&Problem>,
    ) -> anyhow::Result<()> {
        let custom_id = String::from_utf8(self.spool.read(job.custom_id)?)?;
        let (custom_id, reply) = (Some(custom_id.as_str()), Some(reply));
        let answer = Answer { id: job.id, line: job.line, custom_id, reply, problem };
        self.output.append(answer.to_line().as_bytes(), problem.is_some())?;
        self.blame.answered(job, problem.is_some());
        self.failing = None;
        Ok(())
    }

    fn back_off(&mut self, job: Job, cause: String, retry_after: Option<Duration>) {
        self.window.shrink(self.open.len(), retry_after, Instant::now());
        self.retry(job, cause);
    }

    fn retry(&mut self, job: Job, cause: String) {
        self.progress.retrying(&cause);
        let since = self.failing.take().map_or_else(Instant::now, |(since, _)| since);
        self.failing = Some((since, cause));
        self.queue.push_back(job);
    }
}
