#![cfg(test)]

mod concurrency;
mod figures;
mod findings;
mod grouping;
mod percentiles;
mod support;
mod table;
