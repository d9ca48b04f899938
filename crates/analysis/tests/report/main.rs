#![cfg(test)]

mod concurrency;
mod costs;
mod figures;
mod findings;
mod grouping;
mod percentiles;
mod rollups;
mod support;
mod table;
