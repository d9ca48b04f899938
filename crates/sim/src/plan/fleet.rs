//! Which backends make today's fleet. A journal also has their old names, and those that have left.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::ensure;
use tailwise_core::{Record, Slo};

/// A backend with fewer requests has not been there long enough to show who else is.
const LEAST_REQUESTS: usize = 20;

pub struct Fleet {
    pub(super) members: Vec<Member>,
    /// Backends that may have been renamed or replaced, or may only be idle.
    pub(super) doubtful: Vec<Member>,
    pub(super) notes: Vec<String>,
}

pub(super) struct Member {
    pub name: Arc<str>,
    /// In order of arrival, all under its latest name.
    pub records: Vec<Record>,
    /// Its records are a benchmark's, whose `concurrency` is that of their run.
    pub is_benchmarked: bool,
    server: Option<u64>,
    /// When it was sent its first request, and its last.
    period: (SystemTime, SystemTime),
}

impl Fleet {
    /// Every backend in the records counts, as when the user has named them.
    pub fn of_all(records: &[Record]) -> anyhow::Result<Self> {
        let mut records: Vec<_> =
            records.iter().filter(|record| record.endpoint.generates()).collect();
        let models: BTreeSet<_> =
            records.iter().filter_map(|record| record.model.as_deref()).collect();
        ensure!(
            models.len() <= 1,
            "the traffic is for several models; pick one with --model: {models:?}"
        );
        records.sort_by_key(|record| record.arrived_at);
        let (mut servers, mut latest_names) = (BTreeMap::new(), BTreeMap::new());
        for record in &records {
            if let Some((name, server)) = record.backend.as_ref().zip(record.server) {
                servers.insert(name, server);
                latest_names.insert(server, name);
            }
        }
        // A name that has moved on to another server no longer stands for the first.
        latest_names.retain(|server, name| servers[*name] == *server);
        let (mut members, mut renamed) = (BTreeMap::new(), BTreeSet::new());
        for record in records {
            let Some((name, held)) = record.backend.as_ref().zip(record.dispatched_after) else {
                continue;
            };
            let server = servers.get(name).copied();
            let latest = record.server.or(server).and_then(|server| latest_names.get(&server));
            let latest = latest.copied().unwrap_or(name);
            renamed.extend((latest != name).then_some((name, latest)));
            let sent = record.arrived_at.checked_add(held).unwrap_or(record.arrived_at);
            let member = members.entry(latest).or_insert_with(|| Member {
                name: latest.clone(),
                records: Vec::new(),
                is_benchmarked: false,
                server,
                period: (sent, sent),
            });
            member.period = (member.period.0.min(sent), member.period.1.max(sent));
            member.records.push(Record { backend: Some(latest.clone()), ..record.clone() });
        }
        let note = |(old, new)| format!("{old} and {new} are one server, which counts once.");
        let notes = renamed.into_iter().map(note).collect();
        Ok(Self { members: members.into_values().collect(), doubtful: Vec::new(), notes })
    }

    /// The targets of benchmarks. A record's `concurrency` must be its run's number of clients, and
    /// `None` in a run at a rate.
    pub fn of_bench(records: &[Record]) -> anyhow::Result<Self> {
        let mut fleet = Self::of_all(records)?;
        fleet.members.iter_mut().for_each(|member| member.is_benchmarked = true);
        Ok(fleet)
    }

    /// Without the backends that seem to have left.
    pub fn of_present(records: &[Record]) -> anyhow::Result<Self> {
        let mut fleet = Self::of_all(records)?;
        let gone = fleet.take(Member::has_left);
        if !gone.is_empty() {
            fleet
                .notes
                .push(format!("Left out, as members that have fallen silent: {}.", names(&gone)));
        }
        fleet.doubtful = fleet.take(Member::may_be_replaced);
        if !fleet.doubtful.is_empty() {
            fleet.notes.push(format!(
                "Left out, as perhaps renamed or replaced, since another backend never served at \
                 the same time: {}. To say which are in the fleet, name each with --backend.",
                names(&fleet.doubtful)
            ));
        }
        Ok(fleet)
    }

    fn take(&mut self, test: fn(&Member, &[Member]) -> bool) -> Vec<Member> {
        let results: Vec<_> =
            self.members.iter().map(|member| test(member, &self.members)).collect();
        let mut results = results.into_iter();
        self.members.extract_if(.., |_| results.next() == Some(true)).collect()
    }
}

impl Member {
    /// The last value that its records have.
    pub fn latest<T>(&self, field: impl Fn(&Record) -> Option<T>) -> Option<T> {
        self.records.iter().rev().find_map(field)
    }

    /// That of its latest request, other than batch work.
    pub fn slo(&self) -> Slo {
        self.latest(|record| (!record.batch).then_some(record.slo)).unwrap_or_default()
    }

    fn is_settled(&self) -> bool {
        self.records.len() >= LEAST_REQUESTS
    }

    /// A discovered member is named `ENTRY/HOST:PORT`.
    fn entry(&self) -> Option<&str> {
        let (entry, address) = self.name.split_once('/')?;
        address.contains([':', '.']).then_some(entry)
    }

    /// It is discovered, and was silent for the latter half of its newest peer's time.
    fn has_left(&self, all: &[Self]) -> bool {
        let peers =
            || all.iter().filter(|peer| self.entry().is_some() && peer.entry() == self.entry());
        let joined = peers().filter(|peer| peer.is_settled()).map(|peer| peer.period.0).max();
        joined.zip(peers().map(|peer| peer.period.1).max()).is_some_and(|(joined, now)| {
            self.period.1 < joined + now.duration_since(joined).unwrap_or(Duration::ZERO) / 2
        })
    }

    /// Of two backends that never overlapped, the earlier, unless the later has served too little.
    fn may_be_replaced(&self, all: &[Self]) -> bool {
        all.iter().any(|other| {
            // Older records do not tell two servers from two names of one.
            let may_be_one = self.server.is_none() || other.server.is_none();
            let takes_over = |later: &Self, earlier: &Self| {
                later.is_settled() || may_be_one && later.records.len() >= earlier.records.len()
            };
            self.period.1 < other.period.0 && takes_over(other, self)
                || other.period.1 < self.period.0 && may_be_one && !takes_over(self, other)
        })
    }
}

fn names(members: &[Member]) -> String {
    members.iter().map(|member| &*member.name).collect::<Vec<_>>().join(", ")
}
