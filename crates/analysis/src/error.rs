use std::path::PathBuf;

use crate::Report;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Journal(#[from] tailwise_store::Error),
    #[error(
        "the report would have over {} groups; use fewer --by keys or a shorter --since",
        Report::MAX_GROUPS
    )]
    TooManyGroups,
    #[error("{0:?} and {1:?} hold the same requests, which would count twice; leave one out")]
    Copy(PathBuf, PathBuf),
}
