#![cfg(test)]

mod failures;
mod opening;
mod reading;
mod retention;
mod support;
mod writing;
