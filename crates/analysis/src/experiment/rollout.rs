//! How far a ramp has come.

use serde::Serialize;
use tailwise_store::state::Ramp;
use utoipa::ToSchema;

use crate::Finding;
use crate::present::percent;

#[derive(Clone, Debug, Serialize, ToSchema)]
pub struct Rollout {
    pub state: RolloutState,
    pub arm: String,
    /// What it has unless it is stopped.
    pub share: f64,
    pub next_share: Option<f64>,
    /// The earliest time for that, in seconds since 1970.
    pub next_at: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum RolloutState {
    Ramping,
    Promoted,
    RolledBack,
}

impl Rollout {
    pub(super) fn of(ramp: &Ramp) -> Self {
        let (next_share, next_at_ms) = ramp.next().unzip();
        Self {
            state: match ramp.share() {
                _ if ramp.is_control => RolloutState::RolledBack,
                ..1.0 => RolloutState::Ramping,
                _ => RolloutState::Promoted,
            },
            arm: ramp.arm.clone(),
            share: ramp.share(),
            next_share,
            next_at: next_at_ms.map(|ms| ms / 1000),
        }
    }

    pub(super) fn finding(&self) -> Finding {
        let Self { arm, share, .. } = self;
        let text = match self.state {
            RolloutState::Ramping => {
                format!("{arm} is ramped to {} of the traffic.", percent(*share))
            }
            RolloutState::Promoted => format!("{arm} is promoted, and has all the traffic."),
            RolloutState::RolledBack => {
                format!("It is rolled back, and {arm} has all the traffic.")
            }
        };
        let next = self.next_share.map(|share| {
            format!(
                "It goes on to {} once this step has had its time and traffic. ",
                percent(share)
            )
        });
        let reset = "To go by the config's shares, run tailwise admin reset-arms EXPERIMENT.";
        Finding { kind: "rollout", text, evidence: next.unwrap_or_default() + reset }
    }
}
