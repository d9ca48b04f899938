//! Where the contenders' programs are.

use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};

use crate::contender::Program;

#[derive(clap::Args)]
pub struct Binaries {
    /// The tailwise binary
    #[arg(long, value_name = "PATH", default_value = "target/release/tailwise")]
    tailwise: PathBuf,
    /// Another tailwise binary, which races as the contender `baseline`
    #[arg(long, value_name = "PATH")]
    baseline: Option<PathBuf>,
}

impl Binaries {
    /// The program's absolute path and, for a tailwise, a hash of its build.
    pub fn locate(&self, program: Program) -> anyhow::Result<(PathBuf, Option<String>)> {
        let path = match program {
            Program::Tailwise => &self.tailwise,
            Program::Baseline => self.baseline.as_ref().context("give --baseline PATH")?,
            peer => return Ok((installed(peer)?, None)),
        };
        let bytes = std::fs::read(path).with_context(|| {
            format!("cannot read {}; build it, or give --{}", path.display(), program.name())
        })?;
        let mut hasher = DefaultHasher::new();
        hasher.write(&bytes);
        Ok((path.canonicalize()?, Some(format!("{:016x}", hasher.finish()))))
    }
}

fn installed(peer: Program) -> anyhow::Result<PathBuf> {
    let peers = std::env::var_os("TAILWISE_PEERS")
        .context("TAILWISE_PEERS is not set; race.sh installs the peers and sets it")?;
    let path = std::path::absolute(Path::new(&peers).join("bin").join(peer.name()))?;
    ensure!(path.is_file(), "{} is missing; race.sh installs it", path.display());
    Ok(path)
}
