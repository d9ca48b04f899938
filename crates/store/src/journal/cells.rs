use std::str::FromStr;
use std::time::Duration;

use rusqlite::types::{FromSql, FromSqlError, FromSqlResult, Type, ValueRef};
use rusqlite::{Error, Result, Row};
use tailwise_core::{Ahead, Failover, Labels, Prediction, TokenCount, Trial};

/// Reads a row's columns from left to right, as the types of a record.
pub struct Cells<'a> {
    row: &'a Row<'a>,
    column: usize,
}

impl<'a> Cells<'a> {
    pub fn after_first(row: &'a Row<'a>) -> Self {
        Self { row, column: 0 }
    }

    pub fn next<T: FromSql>(&mut self) -> Result<T> {
        self.column += 1;
        self.row.get(self.column)
    }

    /// The column that was read last.
    pub fn again<T: FromSql>(&self) -> Result<T> {
        self.row.get(self.column)
    }

    pub fn text(&mut self) -> Result<Option<&'a str>> {
        self.column += 1;
        Ok(self.row.get_ref(self.column)?.as_str_or_null()?)
    }

    pub fn optional_duration(&mut self) -> Result<Option<Duration>> {
        Ok(self.next::<Option<Micros>>()?.map(|micros| micros.0))
    }

    pub fn optional_name<T: FromStr<Err = String>>(&mut self) -> Result<Option<T>> {
        Ok(self.next::<Option<Name<T>>>()?.map(|name| name.0))
    }

    pub fn token_count(&mut self) -> Result<Option<TokenCount>> {
        let (tokens, estimated): (Option<u32>, Option<bool>) = (self.next()?, self.next()?);
        Ok(tokens.map(|tokens| TokenCount { tokens, estimated: estimated == Some(true) }))
    }

    pub fn prediction(&mut self) -> Result<Option<Prediction>> {
        Ok(match (self.next()?, self.next()?, self.optional_duration()?) {
            (Some(prompt_tokens), Some(cached_tokens), Some(ttft)) => {
                Some(Prediction { prompt_tokens, cached_tokens, ttft })
            }
            _ => None,
        })
    }

    pub fn ahead(&mut self) -> Result<Option<Ahead>> {
        let (requests, tenant, of_tenant) = (self.next()?, self.next()?, self.next()?);
        let counts = Option::zip(requests, of_tenant);
        Ok(counts.map(|(requests, of_tenant)| Ahead { requests, tenant, of_tenant }))
    }

    pub fn failover(&mut self) -> Result<Option<Failover>> {
        Ok(match (self.next()?, self.optional_name()?, self.optional_duration()?) {
            (Some(backend), Some(engine), Some(time)) => Some(Failover { backend, engine, time }),
            _ => None,
        })
    }

    pub fn trial(&mut self) -> Result<Option<Trial>> {
        let named = (self.next()?, self.next()?, self.optional_name()?);
        let pair = self.next::<Option<i64>>()?.map(i64::cast_unsigned);
        let (Some(experiment), Some(epoch), Some(role)) = named else { return Ok(None) };
        Ok(Some(Trial { experiment, epoch, role, pair }))
    }

    pub fn blob<T>(&mut self, decode: impl FnOnce(&[u8]) -> Option<T>) -> Result<T> {
        self.column += 1;
        self.row.get_ref(self.column)?.as_blob().ok().and_then(decode).ok_or_else(|| {
            Error::FromSqlConversionFailure(self.column, Type::Blob, "malformed blob".into())
        })
    }
}

pub struct Micros(pub Duration);

impl FromSql for Micros {
    fn column_result(value: ValueRef) -> FromSqlResult<Self> {
        let micros = value.as_i64()?;
        let micros = micros.try_into().map_err(|_| FromSqlError::OutOfRange(micros))?;
        Ok(Self(Duration::from_micros(micros)))
    }
}

pub struct JsonLabels(pub Labels);

impl FromSql for JsonLabels {
    fn column_result(value: ValueRef) -> FromSqlResult<Self> {
        serde_json::from_str(value.as_str()?).map(Self).map_err(FromSqlError::other)
    }
}

/// One of the closed sets of names.
pub struct Name<T>(pub T);

impl<T: FromStr<Err = String>> FromSql for Name<T> {
    fn column_result(value: ValueRef) -> FromSqlResult<Self> {
        value.as_str()?.parse().map(Self).map_err(|why: String| FromSqlError::Other(why.into()))
    }
}
