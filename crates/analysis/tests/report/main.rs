#![cfg(test)]

mod figures;
mod grouping;
mod percentiles;
mod support;
mod table;
