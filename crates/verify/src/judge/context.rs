//! A short context shows in long prompts that are refused, or cut without a word.

use tailwise_engines::quirks;

use super::{Judge, Share};
use crate::answers::Answers;
use crate::cause::Cause;
use crate::gap::answered;
use crate::session::Outcome;

impl Judge<'_> {
    /// `has_gateway` says that requests come through a gateway, which sends no prompt to a server
    /// that would cut it.
    pub(super) fn context(&mut self, has_gateway: bool) {
        for (odd, peer) in self.both_ways() {
            let (name, peer_name) = (&odd.name, &peer.name);
            let refused = |pair: &(&Outcome, &Outcome)| pair.0.is_err() && pair.1.is_ok();
            if let Some((Err(refusal), _)) = odd.long.iter().zip(&peer.long).find(refused) {
                let evidence = format!(
                    "{name} refuses a long prompt that {peer_name} takes: {:?}.",
                    refusal.message
                );
                self.differ(Cause::Context, odd, evidence);
            }
            // These errors are not shown, as they may quote the user's prompts.
            let own = Share::of(odd.own.iter().zip(&peer.own).map(|pair| refused(&pair)));
            if let Some((Err(refusal), _)) = odd.own.iter().zip(&peer.own).find(refused) {
                let cause = if refusal.is_overflow { Cause::Context } else { Cause::Template };
                let evidence = format!(
                    "{name} refuses {own} of your prompts (status {}) that {peer_name} takes.",
                    refusal.status
                );
                self.differ(cause, odd, evidence);
            }
            let cut = self.cut(odd, &odd.long, &peer.long).or(self.cut(odd, &odd.own, &peer.own));
            if let Some((kept, whole)) = cut {
                let evidence = format!("{name} keeps {kept} tokens of a prompt of {whole}.");
                self.differ(Cause::Context, odd, evidence);
            }
            let contexts = odd.stated.context.zip(peer.stated.context);
            if let Some((less, more)) = contexts.filter(|(less, more)| less < more) {
                let stated = format!("{name} states a context of {less}, and {peer_name} {more}.");
                if self.has(Cause::Context) {
                    self.differ(Cause::Context, odd, stated);
                } else if quirks(odd.engine).truncates && !has_gateway {
                    let evidence = format!("{stated} It cuts longer prompts with no error.");
                    self.differ(Cause::Context, odd, evidence);
                } else {
                    self.note(stated);
                }
            }
        }
        let (reference, other) = (self.reference, self.other);
        if answered(&reference.long, &other.long).is_empty() && !self.has(Cause::Context) {
            self.note("Long prompts were not compared: both servers refuse them.");
        }
        let neither = reference.own.iter().zip(&other.own).map(|(a, b)| a.is_err() && b.is_err());
        let neither = Share::of(neither);
        if neither.count > 0 {
            let note = format!("Both servers refuse {neither} of your prompts.");
            if neither.count == neither.of {
                self.found.doubt = Some(note);
            } else {
                self.note(note);
            }
        }
    }

    pub(super) fn truncates_own_prompts(&self) -> bool {
        self.both_ways().iter().any(|(odd, peer)| self.cut(odd, &odd.own, &peer.own).is_some())
    }

    /// The two counts of a prompt that `odd` has cut.
    fn cut(&self, odd: &Answers, own: &[Outcome], peers: &[Outcome]) -> Option<(u64, u64)> {
        /// More tokens than a default system message accounts for.
        const LEAST_LOST: u64 = 100;
        let counts = answered(own, peers).into_iter();
        let mut counts = counts.filter_map(|(a, b)| a.prompt_tokens.zip(b.prompt_tokens));
        counts.find(|(kept, whole)| match odd.stated.context {
            Some(context) => kept < whole && *whole > u64::from(context),
            None => self.has_same_prompts() && kept + LEAST_LOST < *whole,
        })
    }
}
