#![cfg(test)]

mod concurrency;
mod costs;
mod experiments;
mod figures;
mod findings;
mod grouping;
mod percentiles;
mod rollups;
mod spill;
mod support;
mod table;
