//! A server that the race has started: a router, or a real engine.

use std::fs::File;
use std::net::{Ipv4Addr, SocketAddr};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, bail};
use rustix::process::{Pid, Signal, kill_process_group};
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream};
use tokio::process::{Child, Command};
use tokio::time::{Instant, sleep, timeout_at};

/// vLLM takes minutes to start on a busy machine.
const STARTUP_LIMIT: Duration = Duration::from_mins(10);
const STARTUP_POLL: Duration = Duration::from_millis(200);
const LOG_LINES_SHOWN: usize = 12;

/// Dropping it kills the process and its children.
pub struct Process {
    child: Child,
    group: Option<Pid>,
    folder: TempDir,
}

impl Process {
    /// It runs in `folder`, which also takes its log and its temporary files.
    pub fn spawn(command: &mut Command, folder: TempDir) -> anyhow::Result<Self> {
        let log = File::create(folder.path().join("log"))?;
        let child = command
            .current_dir(&folder)
            .env("TMPDIR", folder.path())
            .envs([("HF_HUB_OFFLINE", "1"), ("NO_PROXY", "127.0.0.1"), ("no_proxy", "127.0.0.1")])
            .stdin(Stdio::null())
            .stdout(log.try_clone()?)
            .stderr(log)
            .process_group(0)
            .spawn()
            .with_context(|| format!("cannot run {}", command.as_std().get_program().display()))?;
        let group = child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?));
        Ok(Self { child, group, folder })
    }

    pub async fn wait_until(&mut self, is_ready: impl AsyncFn() -> bool) -> anyhow::Result<()> {
        let deadline = Instant::now() + STARTUP_LIMIT;
        while Instant::now() < deadline {
            if timeout_at(deadline, is_ready()).await == Ok(true) {
                return Ok(());
            }
            self.check_alive()?;
            sleep(STARTUP_POLL).await;
        }
        bail!("not ready within {STARTUP_LIMIT:?}:\n{}", self.last_words())
    }

    pub fn check_alive(&mut self) -> anyhow::Result<()> {
        match self.child.try_wait()? {
            Some(status) => bail!("a server ended ({status}):\n{}", self.last_words()),
            None => Ok(()),
        }
    }

    fn last_words(&self) -> String {
        let log = std::fs::read_to_string(self.folder.path().join("log")).unwrap_or_default();
        let lines: Vec<_> = log.lines().collect();
        lines[lines.len().saturating_sub(LOG_LINES_SHOWN)..].join("\n")
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.group.map(|group| kill_process_group(group, Signal::KILL));
    }
}

/// Bound but not listening: a server can take the port, and the kernel gives it to nobody else.
pub fn reserve_port() -> std::io::Result<TcpSocket> {
    let socket = TcpSocket::new_v4()?;
    socket.set_reuseaddr(true)?;
    socket.bind((Ipv4Addr::LOCALHOST, 0).into())?;
    Ok(socket)
}

/// The whole reply, if its status is 200.
pub async fn get(address: SocketAddr, path: &str) -> Option<String> {
    let mut socket = TcpStream::connect(address).await.ok()?;
    let request = format!("GET {path} HTTP/1.1\r\nHost: {address}\r\nConnection: close\r\n\r\n");
    socket.write_all(request.as_bytes()).await.ok()?;
    let mut reply = String::new();
    socket.read_to_string(&mut reply).await.ok()?;
    reply.starts_with("HTTP/1.1 200").then_some(reply)
}
