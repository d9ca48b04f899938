//! Reads the requests that spilled, through an index, so that the others cost no time.

use rusqlite::{Result, Row};
use tailwise_core::{Endpoint, Record, Slo};

use super::cells::{Cells, Micros, Name};
use super::figures::Shared;
use super::schema::FIRST_WITH_SPILL;
use super::{Query, Reader};
use crate::Error;

const SELECT: &str = "SELECT seq, arrived_at_us, spilled_from, tenant, model, backend, engine, arm, \
    outcome, verdict, prompt_tokens, prompt_tokens_estimated, output_tokens, \
    output_tokens_estimated, cost \
    FROM (SELECT * FROM requests INDEXED BY requests_that_spilled WHERE spilled_from IS NOT NULL)";

impl Reader {
    /// Passes on records with only the columns above, in the order in which they were written.
    pub fn each_spilled(&self, query: Query, mut take: impl FnMut(&Record)) -> Result<(), Error> {
        if self.version < FIRST_WITH_SPILL {
            return Ok(());
        }
        let (first, last) = self.stored(query)?;
        let mut shared = Shared::default();
        let mut record =
            Record::new("".into(), std::time::UNIX_EPOCH, Endpoint::Chat, Slo::default());
        let mut take = |row: &Row| decode(row, &mut shared, &mut record).map(|()| take(&record));
        let mut remaining = Some(first);
        while let Some(first) = remaining {
            remaining = self.some_rows(SELECT, query, (first, last), &mut take)?;
        }
        Ok(())
    }
}

fn decode(row: &Row, shared: &mut Shared, record: &mut Record) -> Result<()> {
    let cells = &mut Cells::after_first(row);
    record.arrived_at = std::time::UNIX_EPOCH + cells.next::<Micros>()?.0;
    record.spilled_from = shared.name(cells)?;
    record.tenant = shared.name(cells)?;
    record.model = shared.name(cells)?;
    record.backend = shared.name(cells)?;
    record.engine = cells.optional_name()?;
    record.arm = shared.name(cells)?;
    record.outcome = cells.next::<Name<_>>()?.0;
    record.verdict = cells.next::<Name<_>>()?.0;
    record.prompt_tokens = cells.token_count()?;
    record.output_tokens = cells.token_count()?;
    record.cost = cells.next()?;
    Ok(())
}
