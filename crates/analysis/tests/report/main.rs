#![cfg(test)]

mod concurrency;
mod experiments;
mod figures;
mod findings;
mod grouping;
mod percentiles;
mod support;
mod table;
