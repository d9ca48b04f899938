//! A contender's process.

use std::fs::File;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, bail};
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream};
use tokio::process::{Child, Command};
use tokio::time::{sleep, timeout};

use crate::contender::{Contender, Program};
use crate::tuning::{self, Setting};

const STARTUP_LIMIT: Duration = Duration::from_secs(180);
const STARTUP_POLL: Duration = Duration::from_millis(200);
const LOG_LINES_SHOWN: usize = 12;

/// Dropping it kills the process.
pub struct Router {
    pub address: SocketAddr,
    child: Child,
    folder: TempDir,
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
        let addresses = [ports[0].local_addr()?, ports[1].local_addr()?];
        let log = File::create(folder.path().join("log"))?;
        let child = Command::new(binary)
            .args(tuning::arguments(contender, setting, addresses, folder.path())?)
            .current_dir(&folder)
            .envs([("HF_HUB_OFFLINE", "1"), ("NO_PROXY", "127.0.0.1"), ("no_proxy", "127.0.0.1")])
            .stdin(Stdio::null())
            .stdout(log.try_clone()?)
            .stderr(log)
            .kill_on_drop(true)
            .spawn()
            .with_context(|| format!("cannot run {}", binary.display()))?;
        let mut router = Self { address: addresses[0], child, folder, _ports: ports };
        let ready = timeout(STARTUP_LIMIT, async {
            while !is_ready(contender.program, addresses[0], setting).await {
                router.check_alive()?;
                sleep(STARTUP_POLL).await;
            }
            anyhow::Ok(())
        });
        match ready.await {
            Ok(ready) => ready.map(|()| router),
            Err(_) => bail!("not ready within {STARTUP_LIMIT:?}:\n{}", router.last_words()),
        }
    }

    pub fn check_alive(&mut self) -> anyhow::Result<()> {
        match self.child.try_wait()? {
            Some(status) => bail!("the router ended ({status}):\n{}", self.last_words()),
            None => Ok(()),
        }
    }

    pub async fn stop(mut self) -> anyhow::Result<()> {
        self.check_alive()?;
        Ok(self.child.kill().await?)
    }

    fn last_words(&self) -> String {
        let log = std::fs::read_to_string(self.folder.path().join("log")).unwrap_or_default();
        let lines: Vec<_> = log.lines().collect();
        lines[lines.len().saturating_sub(LOG_LINES_SHOWN)..].join("\n")
    }
}

/// Bound but not listening: the router can take the port, and the kernel gives it to nobody else.
pub fn reserve_port() -> std::io::Result<TcpSocket> {
    let socket = TcpSocket::new_v4()?;
    socket.set_reuseaddr(true)?;
    socket.bind((Ipv4Addr::LOCALHOST, 0).into())?;
    Ok(socket)
}

async fn is_ready(program: Program, address: SocketAddr, setting: &Setting<'_>) -> bool {
    match program {
        Program::Tailwise => get(address, "/ready").await.is_some(),
        Program::Nginx | Program::Haproxy => get(address, "/v1/models").await.is_some(),
        Program::Smg | Program::VllmRouter | Program::SglangRouter => {
            let workers = get(address, "/workers").await.unwrap_or_default();
            workers.matches(r#""is_healthy":true"#).count() == setting.backends.len()
        }
    }
}

/// The whole reply, if its status is 200.
async fn get(address: SocketAddr, path: &str) -> Option<String> {
    let mut socket = TcpStream::connect(address).await.ok()?;
    let request = format!("GET {path} HTTP/1.1\r\nHost: {address}\r\nConnection: close\r\n\r\n");
    socket.write_all(request.as_bytes()).await.ok()?;
    let mut reply = String::new();
    socket.read_to_string(&mut reply).await.ok()?;
    reply.starts_with("HTTP/1.1 200").then_some(reply)
}
