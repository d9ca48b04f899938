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
}
