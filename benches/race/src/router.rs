//! A contender's process.

use std::net::SocketAddr;
use std::path::Path;

use anyhow::Context;
use tokio::net::TcpSocket;
use tokio::process::Command;

use crate::contender::{Contender, Program};
use crate::process::{Process, get, reserve_port};
use crate::tuning::{self, Setting};

pub struct Router {
    pub address: SocketAddr,
    pub process: Process,
    _ports: [TcpSocket; 2],
}

impl Router {
    /// Returns once the router knows all of its backends.
    pub async fn start(
        contender: Contender,
        binary: &Path,
        setting: &Setting<'_>,
    ) -> anyhow::Result<Self> {
        let folder = tempfile::tempdir().context("cannot make a temporary folder")?;
        let ports = [reserve_port()?, reserve_port()?];
        let addresses @ [address, _] = [ports[0].local_addr()?, ports[1].local_addr()?];
        let arguments = tuning::arguments(contender, setting, addresses, folder.path())?;
        let mut process = Process::spawn(Command::new(binary).args(arguments), folder)?;
        process.wait_until(|| is_ready(contender.program, address, setting)).await?;
        Ok(Self { address, process, _ports: ports })
    }
}

async fn is_ready(program: Program, address: SocketAddr, setting: &Setting<'_>) -> bool {
    match program {
        Program::Tailwise | Program::Baseline => get(address, "/ready").await.is_some(),
        Program::Nginx | Program::Haproxy => get(address, "/v1/models").await.is_some(),
        Program::Smg | Program::VllmRouter | Program::SglangRouter => {
            let workers = get(address, "/workers").await.unwrap_or_default();
            workers.matches(r#""is_healthy":true"#).count() == setting.backends.len()
        }
    }
}
