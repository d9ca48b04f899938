#![cfg(test)]

mod failures;
mod opening;
mod reading;
mod retention;
mod rollups;
mod support;
mod writing;
