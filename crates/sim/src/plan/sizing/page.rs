use jiff::Timestamp;
use tailwise_analysis::present::{Page, Sheet, figure};
use tailwise_analysis::{Finding, in_context};

use super::{Backend, Sizing};

impl Sizing {
    pub fn to_page(&self) -> Page {
        let who = if self.think_time_s.is_some() { "people" } else { "users" };
        let row = |backend: &Backend| {
            let unknown = if backend.users_at_most == Some(0) { "-" } else { "unknown" };
            let needed = |count: Option<u32>, fewest: Option<u32>| {
                count.map_or(unknown.into(), |count| {
                    range(fewest.unwrap_or(count).min(count), Some(count))
                })
            };
            let most = backend.users_at_most.filter(|most| *most > 0);
            let lacking = self.fleet_users_at_most.map(|held| self.users.saturating_sub(held));
            vec![
                backend.name.clone(),
                range(backend.users, backend.users_at_most),
                needed(backend.alone, most.map(|most| self.users.div_ceil(most))),
                needed(
                    backend.to_add,
                    most.zip(lacking).map(|(most, lacking)| lacking.div_ceil(most)),
                ),
            ]
        };
        let speed = Some(self.per_user_tokens_per_s).filter(|speed| *speed > 0.0);
        let speed = speed.map(|speed| format!(" at {speed} tok/s")).unwrap_or_default();
        let sheet = Sheet {
            title: format!("How many {who} each holds{speed} inside the SLO"),
            headings: ["backend", who, "needed\nalone", "needed\nto add"].map(Into::into).into(),
            name_columns: 1,
            rows: self.backends.iter().map(row).collect(),
        };
        let demand = match self.needed_tokens_per_s {
            Some(needed) => format!("{} users{speed} need {needed} tok/s.", self.users),
            None => format!(
                "{} people are active at once, and each thinks for {} s between requests.",
                self.users,
                figure(self.think_time_s)
            ),
        };
        let (kind, verdict) = match self.holds {
            Some(true) => ("slo_held", "This fleet holds them."),
            Some(false) => ("slo_failed", "This fleet does not hold them."),
            None => ("undecided", "The measurements do not tell whether this fleet holds them."),
        };
        let evidence =
            format!("It holds {} such {who}.", range(self.fleet_users, self.fleet_users_at_most));
        let of_fleet = Finding { kind, text: format!("{demand} {verdict}"), evidence };
        let busy_hour = self.busy_hour.map(|hour| Finding {
            kind: "busy_hour",
            text: format!(
                "The journal's busiest period began at {:.0}.",
                Timestamp::try_from(hour.start).unwrap_or_default()
            ),
            evidence: format!("It had {} requests in {:.0} s.", hour.requests, hour.seconds),
        });
        Page {
            title: "Tailwise sizing".into(),
            findings: [of_fleet]
                .into_iter()
                .chain(busy_hour)
                .chain(self.backends.iter().map(Backend::finding))
                .collect(),
            sheets: vec![sheet],
            notes: self.notes.clone(),
            ..Page::default()
        }
    }
}

impl Backend {
    fn finding(&self) -> Finding {
        let Self { name, users, .. } = self;
        let how = if self.simulated { "In simulation it" } else { "It" };
        let figures = self.nearest.as_ref().map(|row| format!("{how} gave {}.", in_context(row)));
        let failure = self.failed_at.map(|level| format!("It failed at concurrency {level}."));
        let remedy = match (&self.settle_with, self.users_at_most) {
            (Some(command), _) => Some(format!(
                "The measurements do not show its limit. Run {command}, and give that file to --bench."
            )),
            (_, Some(most)) if most > *users && self.simulated => {
                Some(format!("Near {most} it is saturated, so the plan counts on {users}."))
            }
            (_, Some(most)) if most > *users => Some(format!(
                "To narrow that, run `tailwise bench` with a --concurrency between {users} and {}.",
                most + 1
            )),
            _ => None,
        };
        Finding {
            kind: "users",
            text: format!("{name} holds {} of them.", range(*users, self.users_at_most)),
            evidence: figures
                .into_iter()
                .chain(failure)
                .chain(remedy)
                .collect::<Vec<_>>()
                .join(" "),
        }
    }
}

fn range(least: u32, most: Option<u32>) -> String {
    match most {
        None => format!("at least {least}"),
        Some(most) if most == least => least.to_string(),
        Some(most) => format!("{least} to {most}"),
    }
}
