//! Adds records to the rollups, and keeps those within their limits. Callers hold the write lock.

use std::sync::{Arc, LazyLock};

use foldhash::HashMap;
use rusqlite::{Connection, OptionalExtension, Result, Row, params_from_iter};

use super::contents::{Contents, GROUP_COLUMNS, Group};
use super::grain::DAY_US;
use super::{Grain, Progress, View};
use crate::journal::budget::{Budget, PAGE_BYTES};
use crate::journal::figures::{SELECT, Shared};
use crate::journal::row::unix_micros;
use crate::journal::{Cause, Loss, Part, losses};

/// A month can be compared with the same one two years before.
const MAX_AGE_US: i64 = 792 * DAY_US;
/// This month and the two before it may not be billed yet, so they are kept whatever they take.
const UNBILLED_US: i64 = 93 * DAY_US;
/// Roughly what a rollup's names and its entry in the index take.
const NAMES_BYTES: i64 = 192;

static FIND: LazyLock<String> = LazyLock::new(|| {
    let is_same = GROUP_COLUMNS.replace(',', " IS ? AND");
    format!("SELECT rowid, length(sums), sums FROM rollups WHERE {is_same} IS ?")
});
static INSERT: LazyLock<String> = LazyLock::new(|| {
    let values = "?, ".repeat(GROUP_COLUMNS.split(',').count());
    format!(
        "INSERT INTO rollups ({GROUP_COLUMNS}, first_seq, last_seq, sums) VALUES ({values}?, ?, ?)"
    )
});

/// What is to be added to one rollup, and the first and the last `seq` that it came from.
struct Addition {
    seqs: (i64, i64),
    contents: Contents,
}

/// How many more end users may be named, for each month and tenant that has been looked up.
type Room = HashMap<(i64, Option<Arc<str>>), u32>;

pub fn is_behind(connection: &Connection) -> Result<bool> {
    let sql = "SELECT EXISTS (SELECT 1 FROM requests WHERE seq > (SELECT seq FROM rolled_up))";
    connection.prepare_cached(sql)?.query_row([], |row| row.get(0))
}

/// Adds the next records after the mark, up to `most` of them, and none after the `seq` `through`.
pub fn advance(connection: &Connection, budget: Budget, most: u32, through: i64) -> Result<()> {
    let mut progress = Progress::load(connection)?;
    let next = "SELECT max(seq) FROM \
                (SELECT seq FROM requests WHERE seq > ?1 AND seq <= ?2 ORDER BY seq LIMIT ?3)";
    let mut next = connection.prepare_cached(next)?;
    let last = next.query_row((progress.seq, through, most), |row| row.get::<_, Option<i64>>(0))?;
    let Some(last) = last else { return Ok(()) };

    let mut room = Room::default();
    for (mut group, addition) in sum_up(connection, progress, last)? {
        if !may_name_user(connection, &group, budget, &mut room)? {
            group.user = Some("".into());
        }
        progress.bytes[group.grain as usize] += merge(connection, &group, addition)?;
    }
    Progress { seq: last, ..progress }.save(connection)
}

fn sum_up(connection: &Connection, from: Progress, last: i64) -> Result<HashMap<Group, Addition>> {
    let sql =
        format!("{SELECT} WHERE seq > ?1 AND seq <= ?2 AND role IS NOT 'shadow' ORDER BY seq");
    let mut select = connection.prepare_cached(&sql)?;
    let (mut rows, mut shared) = (select.query((from.seq, last))?, Shared::default());
    let mut additions = HashMap::<Group, Addition>::default();
    while let Some(row) = rows.next()? {
        let seq = row.get(0)?;
        let Ok(record) = shared.decode(row).map(Box::new) else {
            losses::note(connection, &Loss::until_now(Cause::Damaged))?;
            continue;
        };
        let starts = Grain::ALL.map(|grain| grain.floor(unix_micros(record.arrived_at)));
        let mut add = |part: Part, view| {
            for (grain, start) in Grain::ALL.into_iter().zip(starts) {
                if start >= from.kept_from[grain as usize] {
                    let addition = additions
                        .entry(Group::of(part.record(), grain, start, view))
                        .or_insert_with(|| Addition {
                            seqs: (seq, seq),
                            contents: Contents::default(),
                        });
                    addition.seqs.1 = seq;
                    addition.contents.add(&part, grain);
                }
            }
        };
        if record.failover.is_some() {
            Part::all_of(record.clone()).for_each(|part| add(part, View::Parts));
            add(Part::Last(record), View::Whole);
        } else {
            add(Part::Last(record), View::Both);
        }
    }
    Ok(additions)
}

/// A user is named for all of a month or for none of it, so that no user's bill is partial.
fn may_name_user(
    connection: &Connection,
    group: &Group,
    budget: Budget,
    room: &mut Room,
) -> Result<bool> {
    const OF_TENANT: &str = "FROM rollups WHERE grain = 'month' AND start_us = ?1 AND tenant IS ?2";
    let Some(user) = &group.user else { return Ok(true) };
    let mut is_named = connection.prepare_cached(&format!("SELECT 1 {OF_TENANT} AND user = ?3"))?;
    if is_named.exists((group.start, &group.tenant, user))? {
        return Ok(true);
    } else if is_named.exists((group.start, &group.tenant, ""))? {
        return Ok(false);
    }
    let tenant = (group.start, group.tenant.clone());
    let left = match room.get(&tenant) {
        Some(left) => *left,
        None => {
            let count = format!("SELECT count(DISTINCT user) {OF_TENANT}");
            let mut count = connection.prepare_cached(&count)?;
            budget.users.saturating_sub(count.query_row((tenant.0, &tenant.1), |row| row.get(0))?)
        }
    };
    room.insert(tenant, left.saturating_sub(1));
    Ok(left > 0)
}

/// Returns by how many bytes the rollups grew.
fn merge(connection: &Connection, group: &Group, addition: Addition) -> Result<i64> {
    let Addition { seqs: (first, last), mut contents } = addition;
    let decode = |row: &Row| Ok((row.get::<_, i64>(0)?, row.get::<_, i64>(1)?, row.get(2).ok()));
    let found = connection
        .prepare_cached(&FIND)?
        .query_row(params_from_iter(group.values()), decode)
        .optional()?;
    let Some((rowid, old_bytes, stored)) = found else {
        let sums = contents.to_bytes()?;
        let bytes = sums.len() as i64;
        let values = group.values().chain([first.into(), last.into(), sums.into()]);
        connection.prepare_cached(&INSERT)?.execute(params_from_iter(values))?;
        return Ok(NAMES_BYTES + bytes);
    };
    match stored {
        Some(stored) => contents.absorb(stored),
        None => losses::note(connection, &Loss::until_now(Cause::Damaged))?,
    }
    let update = "UPDATE rollups SET first_seq = min(first_seq, ?2), last_seq = max(last_seq, ?3), \
                  sums = ?4 WHERE rowid = ?1";
    let sums = contents.to_bytes()?;
    connection.prepare_cached(update)?.execute((rowid, first, last, &sums))?;
    Ok(sums.len() as i64 - old_bytes)
}

/// Deletes some of the oldest rollups if they are too old or too many, and returns whether it did.
pub fn trim(connection: &Connection, budget: Budget, now: i64) -> Result<bool> {
    let mut progress = Progress::load(connection)?;
    for grain in Grain::ALL {
        let (kept_from, bytes) =
            (&mut progress.kept_from[grain as usize], &mut progress.bytes[grain as usize]);
        let keep_from = match grain {
            _ if *bytes <= budget.rollups.cast_signed() => now - MAX_AGE_US,
            Grain::Hour => grain.floor(now),
            Grain::Month => now - UNBILLED_US,
        };
        let mut oldest =
            connection.prepare_cached("SELECT min(start_us) FROM rollups WHERE grain = ?1")?;
        let oldest = oldest.query_row([grain.as_str()], |row| row.get::<_, Option<i64>>(0))?;
        let Some(oldest) = oldest.filter(|start| *start < keep_from.max(*kept_from)) else {
            continue;
        };
        // Readers pass over all of it from now on, however many steps the deletion takes.
        *kept_from = grain.ceil(oldest + 1).max(*kept_from);
        let mut delete = connection.prepare_cached(
            "DELETE FROM rollups WHERE rowid IN \
             (SELECT rowid FROM rollups WHERE grain = ?1 AND start_us = ?2 LIMIT ?3) \
             RETURNING length(sums)",
        )?;
        let most = (budget.prune / PAGE_BYTES).cast_signed();
        for freed in delete.query_map((grain.as_str(), oldest, most), |row| row.get::<_, i64>(0))? {
            *bytes -= NAMES_BYTES + freed?;
        }
        return progress.save(connection).map(|()| true);
    }
    Ok(false)
}

/// Adds the rollups of another journal, and returns the `seq` up to which they hold its records.
pub fn copy(from: &Connection, into: &Connection) -> Result<i64> {
    let (theirs, mut progress) = (Progress::load(from)?, Progress::load(into)?);
    progress.whole_from = progress.whole_from.max(theirs.whole_from);
    let sql = format!("SELECT {GROUP_COLUMNS}, sums FROM rollups WHERE grain = ?1");
    for grain in Grain::ALL {
        let (at, mut select) = (grain as usize, from.prepare(&sql)?);
        progress.kept_from[at] = progress.kept_from[at].max(theirs.kept_from[at]);
        let mut rows = select.query([grain.as_str()])?;
        while let Some(row) = rows.next()? {
            // Their records get new numbers here.
            let addition = Addition { seqs: (0, i64::MAX), contents: row.get("sums")? };
            progress.bytes[at] += merge(into, &Group::decode(grain, row)?, addition)?;
        }
    }
    progress.save(into).map(|()| theirs.seq)
}

/// Notes that the rollups will not have the records that retention deleted from another journal.
pub fn lack(connection: &Connection, losses: &[Loss]) -> Result<()> {
    let deleted = losses.iter().filter(|loss| loss.cause.is_retention());
    let until = deleted.map(|loss| unix_micros(loss.until) + 1).max().unwrap_or(0);
    connection
        .execute("UPDATE rolled_up SET whole_from_us = max(whole_from_us, ?1)", [until])
        .map(drop)
}

/// For records that came with their rollups.
pub fn mark_all_as_rolled_up(connection: &Connection) -> Result<()> {
    connection
        .execute_batch("UPDATE rolled_up SET seq = coalesce((SELECT max(seq) FROM requests), 0)")
}
