//! How many users each backend holds at a speed for each, from its measured curve.

use serde::Serialize;
use tailwise_analysis::present::{Page, Sheet, figure};
use tailwise_analysis::{Curve, Finding, Row, in_context};

#[derive(Serialize)]
pub struct Sizing {
    users: u32,
    per_user_tokens_per_s: f64,
    needed_tokens_per_s: f64,
    /// The sum over the backends.
    pub fleet_users: u32,
    pub backends: Vec<Backend>,
    pub notes: Vec<String>,
}

#[derive(Serialize)]
pub struct Backend {
    name: String,
    pub users: u32,
    /// It was not measured on both sides of its limit.
    at_least: bool,
    /// How many of it would hold all the users.
    pub alone: Option<u32>,
    /// How many more of it would make up what the fleet lacks.
    pub to_add: Option<u32>,
    /// Its measured point nearest to `users`.
    nearest: Option<Row>,
}

impl Sizing {
    pub fn new(users: u32, per_user_tokens_per_s: f64, curves: &[Curve]) -> Self {
        let held: Vec<_> =
            curves.iter().map(|curve| users_held(curve, per_user_tokens_per_s)).collect();
        let fleet_users: u32 = held.iter().map(|(users, _)| users).sum();
        let backend = |(curve, (held, at_least)): (&Curve, (u32, bool))| Backend {
            name: curve.backend.clone(),
            users: held,
            at_least,
            alone: (held > 0).then(|| users.div_ceil(held)),
            to_add: (held > 0).then(|| users.saturating_sub(fleet_users).div_ceil(held)),
            nearest: curve.nearest(held.max(1).into()).cloned(),
        };
        let backends = curves.iter().zip(held).map(backend).collect();
        let needed_tokens_per_s = f64::from(users) * per_user_tokens_per_s;
        Self {
            users,
            per_user_tokens_per_s,
            needed_tokens_per_s,
            fleet_users,
            backends,
            notes: Vec::new(),
        }
    }

    pub fn to_page(&self) -> Page {
        let Self {
            users,
            per_user_tokens_per_s: speed,
            needed_tokens_per_s: needed,
            fleet_users,
            ..
        } = *self;
        let count = |it: Option<u32>| it.map_or("-".into(), |it| it.to_string());
        let row = |it: &Backend| {
            let held = format!("{}{}", it.users, if it.at_least { "+" } else { "" });
            vec![it.name.clone(), held, count(it.alone), count(it.to_add)]
        };
        let headings =
            ["backend", "users", "needed\nalone", "needed\nto add"].map(Into::into).into();
        let title = format!("Users at once, each at {speed} tok/s and inside the SLO");
        let is_unsure = self.backends.iter().any(|backend| backend.at_least);
        let (kind, verdict) = match fleet_users >= users {
            true => ("slo_held", "gives that"),
            false if is_unsure => ("slo_failed", "has not been seen to give that"),
            false => ("slo_failed", "does not give that"),
        };
        let of_fleet = Finding {
            kind,
            text: format!(
                "{users} users at {speed} tok/s need {needed} tok/s. This fleet {verdict}."
            ),
            evidence: format!(
                "It holds {fleet_users} such users, which is {} tok/s.",
                figure(Some(f64::from(fleet_users) * speed))
            ),
        };
        let of_backend = |it: &Backend| Finding {
            kind: "users",
            text: format!(
                "{} holds {}{} of them.",
                it.name,
                if it.at_least { "at least " } else { "" },
                it.users
            ),
            evidence: it
                .nearest
                .as_ref()
                .map_or("It has too few requests to tell.".into(), |row| {
                    format!("It gave {}.", in_context(row))
                }),
        };
        Page {
            title: "Tailwise sizing".into(),
            findings: [of_fleet].into_iter().chain(self.backends.iter().map(of_backend)).collect(),
            sheets: vec![Sheet {
                title,
                headings,
                name_columns: 1,
                rows: self.backends.iter().map(row).collect(),
            }],
            notes: is_unsure
                .then(|| {
                    "+ It was not measured at a concurrency that would tell; sweep it with `tailwise bench`.".into()
                })
                .into_iter()
                .chain(self.notes.clone())
                .collect(),
            curves: Vec::new(),
        }
    }
}

/// Nothing is extrapolated. Also says whether it was the measurements that ran out.
fn users_held(curve: &Curve, speed: f64) -> (u32, bool) {
    let mut levels = curve.sound_points().map(Row::concurrency);
    let Some(lowest) = levels.next() else { return (0, true) };
    let highest = levels.next_back().unwrap_or(lowest);
    let fails_somewhere = curve.first_outside_slo().is_some();
    let most =
        if fails_somewhere { curve.slo_held_to.unwrap_or(0.0).min(highest) } else { highest };
    let is_fast_enough = |users: &u32| {
        let level = f64::from(*users).clamp(lowest, highest);
        curve.throughput_at(level).is_some_and(|total| total / level >= speed)
    };
    let held = (1..=most.round() as u32).take_while(is_fast_enough).last().unwrap_or(0);
    let may_hold_fewer = held == 0 && lowest >= 1.5;
    (held, may_hold_fewer || !fails_somewhere && held == highest.round() as u32)
}
