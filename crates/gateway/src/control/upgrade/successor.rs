//! The new process, as the old one sees it while it starts.

use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};

use super::channel::{Channel, DETACH, Message, VARIABLE};

/// For any step but its start, on a busy machine.
const STEP_TIMEOUT: Duration = Duration::from_secs(20);
/// A start may spend five minutes downloading a tokenizer.
const START_TIMEOUT: Duration = Duration::from_secs(320);

pub(super) struct Successor {
    pub channel: Channel,
    process: Process,
    listeners: Option<[OwnedFd; 2]>,
}

/// Dropping it kills it.
struct Process {
    /// It starts the real one and exits, unless it is a program that knows nothing of upgrades.
    launcher: Child,
    /// The real one, from its `Hello` until it is known to have ended.
    pid: Option<u32>,
}

/// This process's own command line. The program is looked up afresh, so it may be a new file, or
/// behind a link that has been changed.
pub(super) fn same_command() -> Command {
    let mut words = std::env::args_os();
    let mut command = Command::new(words.next().unwrap_or_default());
    command.args(words);
    command
}

impl Successor {
    pub fn spawn(listeners: &[OwnedFd; 2]) -> Result<Self, String> {
        let mut command = same_command();
        let mut spawn = || {
            let listeners = Some([listeners[0].try_clone()?, listeners[1].try_clone()?]);
            let (own, other) = UnixStream::pair()?;
            let launcher = command.env(VARIABLE, DETACH).stdin(OwnedFd::from(other)).spawn()?;
            let process = Process { launcher, pid: None };
            Ok(Self { channel: Channel::new(own), process, listeners })
        };
        spawn()
            .map_err(|error: io::Error| format!("cannot run {:?}: {error}", command.get_program()))
    }

    pub fn wait_until_started(&mut self) -> Result<(), String> {
        let Message::Hello { pid } = self.receive(STEP_TIMEOUT)? else { return Err(strange()) };
        self.process.pid = Some(pid);
        if let Some(listeners) = self.listeners.take() {
            self.channel.send_listeners(&listeners).map_err(|error| self.explain(&error))?;
        }
        matches!(self.receive(START_TIMEOUT)?, Message::Started {})
            .then_some(())
            .ok_or_else(strange)
    }

    /// Sends it what has been counted, and waits until it has taken that in.
    pub fn hand(&mut self, counts: &Message) -> Result<(), String> {
        self.channel.send(counts).map_err(|error| self.explain(&error))?;
        matches!(self.receive(STEP_TIMEOUT)?, Message::Ready {}).then_some(()).ok_or_else(strange)
    }

    /// Lets it live, and returns its id.
    pub fn keep(mut self) -> (u32, Channel) {
        (self.process.pid.take().unwrap_or_default(), self.channel)
    }

    fn receive(&mut self, timeout: Duration) -> Result<Message, String> {
        match self.channel.set_timeout(timeout).and_then(|()| self.channel.receive()) {
            Ok(Message::Failed { cause }) => {
                // It is about to log the cause and exit.
                self.process.pid = None;
                Err(format!("the new process cannot start: {cause}"))
            }
            received => received.map_err(|error| self.explain(&error)),
        }
    }

    fn explain(&self, error: &io::Error) -> String {
        match error.kind() {
            ErrorKind::WouldBlock | ErrorKind::TimedOut => "the new process did not answer in time",
            ErrorKind::InvalidData => return strange(),
            _ => "the new process ended before it was ready; the log has its output",
        }
        .into()
    }
}

fn strange() -> String {
    "the new process does not follow this release's way of upgrading; restart instead".into()
}

impl Drop for Process {
    fn drop(&mut self) {
        if let Some(pid) = self.pid.and_then(|pid| Pid::from_raw(pid.try_into().ok()?)) {
            let _ = kill_process(pid, Signal::KILL);
        }
        let _ = self.launcher.kill();
        let _ = self.launcher.wait();
    }
}
