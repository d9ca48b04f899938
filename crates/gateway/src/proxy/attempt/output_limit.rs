//! Lowers a request's output limit for an engine that would refuse it. Clients send a large fixed
//! one, and mean it as a ceiling.

use tailwise_engines::{OutputLimit, Overflow};
use tailwise_prompt::Count;
use tailwise_scheduler::Placement;

/// How often a refused request is sent again with a lower limit. One is enough where the engine's
/// error has the figures.
const MAX_LOWERINGS: u32 = 4;

pub(super) struct OutputCeiling {
    /// What the backend is sent.
    pub limit: Option<u32>,
    context: Option<u32>,
    prompt: Count,
    lowerings: u32,
}

impl OutputCeiling {
    /// Lowered only if the engine would surely refuse it, since a lower one might cut the reply.
    pub fn new(asked: Option<u32>, takes: OutputLimit, placement: &Placement) -> Self {
        let (context, prompt) = (placement.context.known(), placement.count);
        let mut ceiling = Self { limit: asked, context, prompt, lowerings: 0 };
        let Some((asked, context)) = asked.zip(context) else { return ceiling };
        let most_room = context.saturating_sub(prompt.tokens.saturating_sub(prompt.margin));
        ceiling.limit = Some(match takes {
            OutputLimit::Context => asked.min(context),
            OutputLimit::Room if asked > most_room && most_room > 0 => {
                ceiling.safe_room(context).unwrap_or(most_room)
            }
            OutputLimit::Room | OutputLimit::Any => asked,
        });
        ceiling
    }

    /// Whether there is a lower limit to try after this refusal.
    pub fn lower(&mut self, overflow: Overflow) -> bool {
        let Some(sent) = self.limit.filter(|_| overflow.counts_output) else { return false };
        let context = overflow.context.or(self.context);
        let lower = match (overflow.most_output, context, overflow.prompt) {
            (Some(most), ..) if most < sent => most,
            (_, Some(context), Some(prompt)) if prompt >= context => return false,
            // SGLang wants a token to spare.
            (_, Some(context), Some(prompt)) => (context - prompt - 1).max(1),
            // With no figures to go by, the limit is halved until it fits.
            _ => context.and_then(|tokens| self.safe_room(tokens)).unwrap_or(sent).min(sent / 2),
        };
        self.lowerings += 1;
        self.limit = Some(lower);
        (1..sent).contains(&lower) && self.lowerings <= MAX_LOWERINGS
    }

    /// What the prompt very likely leaves, unless the estimate's margin takes up most of that.
    fn safe_room(&self, context: u32) -> Option<u32> {
        /// With room for fewer margins than this, subtracting one would cut the reply by too much.
        const MIN_ROOM_IN_MARGINS: u32 = 2;
        let Count { tokens, margin } = self.prompt;
        context
            .checked_sub(tokens.saturating_add(margin))
            .filter(|room| *room > MIN_ROOM_IN_MARGINS * margin)
    }
}
