//! `tailwise batch`: runs a file in OpenAI's batch format through a gateway.
//!
//! The output is the only state. Each of its lines has a hash of the line that it answers, so a
//! later run can tell what is left.

mod blame;
mod exchange;
mod input;
mod lines;
mod order;
mod output;
mod progress;
mod request;
mod run;
mod spool;
mod window;

use std::fs::File;
use std::num::NonZeroU16;
use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use tailwise_config::Backend;

use crate::input::Input;
use crate::output::Output;
pub use crate::progress::Summary;
use crate::run::Run;

pub struct Settings {
    pub gateway: Backend,
    /// The most requests that are open at once.
    pub concurrency: NonZeroU16,
    /// For one reply, with its wait in the gateway.
    pub timeout: Duration,
    /// How long requests are sent again while none is answered.
    pub retry_for: Duration,
}

/// An input, and an output that is known to belong to it and is locked.
pub struct Batch {
    input: Input,
    output: Output,
}

impl Batch {
    /// Reads both files through. An output that is refused is left as it was.
    pub fn open(input: &Path, output: &Path) -> anyhow::Result<Self> {
        let file = File::open(input).with_context(|| format!("cannot read {}", input.display()))?;
        let (mut output, mut answered) = Output::open(output, &file)?;
        let scratch = output.scratch_file()?;
        let read = Input::read(file, scratch, |id| answered.remove(&id).is_some());
        let read = read.with_context(|| format!("cannot run {}", input.display()))?;
        output.accept(&answered, input)?;
        Ok(Self { input: read, output })
    }

    /// An error says why some lines are left for another run.
    pub async fn run(self, settings: &Settings) -> (Summary, anyhow::Result<()>) {
        Run::new(self.input, self.output, settings).finish().await
    }
}
