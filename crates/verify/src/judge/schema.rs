//! What a server's parsers make of the model's output: tool calls, JSON and reasoning.

use tailwise_protocol::fits_schema;

use super::{Judge, Share};
use crate::answers::Answers;
use crate::cause::Cause;
use crate::prompts::{self, TOOL};
use crate::reply::Reply;
use crate::session::Outcome;

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Fit {
    Fits,
    /// The model made no call, or reached the output limit. It may do so on any server.
    Absent,
    /// With what was wrong.
    Broken(&'static str),
    /// With the server's message.
    Refused(String),
}

impl Judge<'_> {
    pub(super) fn parsers(&mut self) {
        self.compare_fits(Cause::ToolParser, "tool calls", tool_calls);
        self.compare_fits(Cause::StructuredOutput, "JSON replies", structured);
        for (odd, peer) in self.both_ways() {
            let is_separated = peer.greedy().any(|reply| !reply.reasoning.is_empty());
            if is_separated && odd.greedy().any(Reply::reasons_in_content) {
                let evidence = format!("{} leaves the reasoning in the reply's content.", odd.name);
                self.differ(Cause::ReasoningParser, odd, evidence);
            }
        }
    }

    fn compare_fits(&mut self, cause: Cause, what: &str, fits_of: fn(&Answers) -> Vec<Fit>) {
        if [self.reference, self.other].iter().any(|it| fits_of(it).is_empty()) {
            return self.note(format!("A server ended no reply, so {what} were not compared."));
        }
        let refuses = |fits: &[Fit]| fits.iter().all(|fit| matches!(fit, Fit::Refused(_)));
        for (odd, peer) in self.both_ways() {
            let (own, peers) = (fits_of(odd), fits_of(peer));
            let (fit, peers_fit) = (fitting(&own), fitting(&peers));
            let fault = own.iter().find_map(|fit| match fit {
                Fit::Broken(fault) => Some((*fault).to_owned()),
                Fit::Refused(message) => Some(format!("it answers {message:?}")),
                Fit::Fits | Fit::Absent => None,
            });
            // A model that only sometimes manages it may do so on one server and not the other, and
            // other weights or another template may never do so, whatever the parser.
            let differs = (fit.count == 0 && peers_fit.count > 1 && self.has_same_model())
                || (fault.is_some() && peers_fit.count == peers_fit.of)
                || (refuses(&own) && !refuses(&peers));
            if differs {
                let fault = fault.as_deref().unwrap_or("it makes none");
                let (name, peer) = (&odd.name, &peer.name);
                let evidence = match peers_fit.count {
                    0 => format!("{peer} takes requests for {what}, and {name} does not: {fault}."),
                    _ => format!(
                        "{peers_fit} {what} fit their schema on {peer}, and {fit} on {name}: {fault}."
                    ),
                };
                self.differ(cause, odd, evidence);
            }
        }
        let neither =
            [self.reference, self.other].iter().all(|it| fitting(&fits_of(it)).count == 0);
        if neither && !self.has(cause) {
            self.note(format!("Neither server gave {what} that fit, so those were not compared."));
        }
    }
}

pub(super) fn fitting(fits: &[Fit]) -> Share {
    Share::of(fits.iter().map(|fit| *fit == Fit::Fits))
}

pub(super) fn tool_calls(answers: &Answers) -> Vec<Fit> {
    judge(&answers.tools, |reply| match &reply.tool_calls[..] {
        [] if reply.content.contains(TOOL) && reply.content.contains(['{', '<']) => {
            Fit::Broken("the call is left in the reply's text")
        }
        [] => Fit::Absent,
        calls if calls.iter().all(|(name, arguments)| name == TOOL && fits(arguments)) => Fit::Fits,
        _ if reply.is_cut_off => Fit::Absent,
        _ => Fit::Broken("a call has the wrong name or arguments"),
    })
}

pub(super) fn structured(answers: &Answers) -> Vec<Fit> {
    judge(&answers.structured, |reply| match reply.content.trim() {
        json if fits(json) => Fit::Fits,
        start if reply.is_cut_off && (start.is_empty() || start.starts_with('{')) => Fit::Absent,
        _ => Fit::Broken("the schema is not enforced"),
    })
}

fn judge(outcomes: &[Outcome], fit: impl Fn(&Reply) -> Fit) -> Vec<Fit> {
    let fit = |outcome: &Outcome| match outcome {
        Ok(reply) => fit(reply),
        Err(refusal) => Fit::Refused(refusal.message.clone()),
    };
    outcomes.iter().map(fit).collect()
}

fn fits(json: &str) -> bool {
    fits_schema(json, &prompts::schema().to_string()) == Some(true)
}
