//! What happens when a guard is dropped.

use std::sync::atomic::Ordering;

use tailwise_core::{Outcome, Record, Role, TokenCount};
use tailwise_protocol::ErrorCode;
use tailwise_scheduler::{Ending, Served};

use super::{Guard, estimate};
use crate::log;

impl Guard {
    fn publish(&mut self, record: Record) {
        let gateway = &self.gateway;
        if !record.has_role(Role::Shadow) {
            gateway.explanations.ended(&mut self.explanation, &record);
            if let Some(tenant) = &self.tenant {
                tenant.usage.count(&record);
            }
            if let Some(trace) = self.trace.filter(|trace| trace.is_sampled) {
                gateway.traces.add(trace, &record);
            }
            if self.live.config.log.requests {
                log::request_ended(&record);
            }
        } else if record.attempts == 0 && record.outcome == Outcome::Rejected {
            // The shadow had no room, which says as little of it as its cap does.
            if let Some((trial, arm)) = record.trial.zip(record.arm) {
                gateway.experiments.skipped_copy(&trial.experiment, &arm);
            }
            return;
        }
        if let Some(enrolment) = &self.enrolment {
            gateway.experiments.observe(&record, enrolment.harm(&record));
        }
        gateway.file(record);
    }

    /// Moves what was observed into the record, and returns what the scheduler may learn from.
    fn complete_record(&mut self) -> Served {
        self.leave_queue();
        if self.ended.is_none() && self.gateway.cutting_off.load(Ordering::Relaxed) {
            self.fail(ErrorCode::NoBackend);
        }
        let record = &mut self.record;
        record.e2e =
            self.ended.unwrap_or_else(|| self.gateway.dispatcher.now()).since(self.arrived);
        if self.early_commit.get().is_some() {
            record.status = Some(200);
        }
        let usage = self.stream.as_ref().map_or(self.usage, |stream| stream.usage);
        let usage = usage.within(self.most_usage.0, self.most_usage.1);
        let reported = |tokens| TokenCount { tokens, estimated: false };
        record.prompt_tokens = usage.prompt.map(reported).or(record.prompt_tokens);
        record.cached_tokens = usage.cached;
        record.output_tokens = usage.output.map(reported);
        let mut decode_time = None;
        if let Some(stream) = self.stream.take() {
            let output = *record.output_tokens.get_or_insert(estimate(stream.token_chunks()));
            // A client that stopped reading and then left has not been let down by the backend.
            let is_own_pace = !self.held_back || record.outcome == Outcome::Ok;
            decode_time = stream.decode_time().filter(|_| self.replies == 1 && is_own_pace);
            record.tpot =
                decode_time.and_then(|time| time.checked_div(output.tokens.saturating_sub(1)));
            // It was waiting for one more token, so a stream that had stalled is late too.
            record.deadline_tokens = (record.outcome == Outcome::Cancelled && is_own_pace)
                .then(|| (output.tokens / self.replies).saturating_add(1));
            record.ttft = stream.first_token.map(|at| at.since(self.arrived));
            record.finish_reason = stream.finish_reason;
            record.gaps = stream.gaps;
        } else if record.endpoint.generates() && record.outcome == Outcome::Ok {
            let tokens = usage.output.or(self.rough_output_tokens).map(|all| all / self.replies);
            record.deadline_tokens = tokens.filter(|_| tokens != usage.output);
        } else if record.outcome == Outcome::Cancelled && !record.streamed {
            record.deadline_tokens = self.max_output;
        }
        if let Some(delay) = self.mask.as_ref().map(|mask| mask.delay) {
            (record.ttft, record.e2e) = (record.ttft.map(|ttft| ttft + delay), record.e2e + delay);
        }
        if let Some(backend) = &self.backend {
            record.engine_state = backend.take_state(record.engine_state.context);
        }
        record.verdict = record.slo.judge(record);
        Served {
            prompt_tokens: usage.prompt,
            cached_tokens: usage.cached,
            output_tokens: record.output_tokens.map(|it| it.tokens).or(self.rough_output_tokens),
            decode_time: decode_time.filter(|_| !self.held_back),
        }
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        let served = self.complete_record();
        let ending = match (self.broke, self.record.outcome) {
            (Some(failure), _) => Ending::Broken(failure),
            (_, Outcome::Ok) => Ending::Served(served),
            (_, Outcome::Cancelled) => Ending::Abandoned,
            _ => Ending::Unused,
        };
        if let Some(member) = &mut self.member {
            member.leave_backend(ending);
            member.leave_tenant();
        }
        if let Some(ticket) = self.ticket {
            let (capped_for, used_tokens) = self.gateway.dispatcher.finish(ticket, ending);
            self.member.take().into_iter().for_each(|mut member| member.settle(used_tokens));
            self.record.tenant_queued = capped_for.min(self.record.queued);
        }
        let Record { id, arrived_at, endpoint, slo, .. } = &self.record;
        let spent = Record::new(id.clone(), *arrived_at, *endpoint, *slo);
        let record = std::mem::replace(&mut self.record, spent);
        self.publish(record);
        self.gateway.active.fetch_sub(1, Ordering::Release);
    }
}
