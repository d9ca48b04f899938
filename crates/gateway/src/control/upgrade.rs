//! Replaces the process without closing its listeners.
//!
//! The old process runs its own command line again, with one end of a socket pair as stdin. That
//! socket has no name, so no other process can ask for the listeners. Over it:
//!
//! 1. The new process says `Hello`, and gets the listeners.
//! 2. It loads its config, probes the backends, and says `Started` or `Failed`.
//! 3. It gets all that the old one has counted, and says `Ready`. Up to here, any failure ends the
//!    new process and changes nothing.
//! 4. The old one stops accepting. The two exchange reports until it has finished its requests.

mod channel;
mod overlap;
mod predecessor;
mod successor;

use std::io;
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tailwise_protocol::{ApiError, ErrorCode};
use tokio::task::spawn_blocking;

use super::{Gateway, systemd};
use crate::server::Phase;
use channel::Message;
pub(super) use overlap::Overlap;
pub use predecessor::{Listeners, Origin, Predecessor};
use successor::Successor;

/// Each upgrade leaves a process behind until its requests end, and each takes memory.
const MAX_OLD_PROCESSES: u32 = 32;
/// How long a process that missed the last change to its file still serves its connections, so that
/// those in use move without a failure. It takes as long to notice any change to the file.
const STALE_CONFIG_GRACE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Upgrades {
    /// Copies of the API's listener and the admin one, for as long as an upgrade is possible.
    listeners: Mutex<Option<[OwnedFd; 2]>>,
    /// The socket to a process that is starting.
    starting: Mutex<Option<UnixStream>>,
    in_progress: Arc<tokio::sync::Mutex<()>>,
}

impl Upgrades {
    /// Ends an upgrade that is not yet past failing, and allows no more.
    pub async fn cancel(&self) {
        self.listeners.lock().take();
        if let Some(socket) = self.starting.lock().take() {
            let _ = socket.shutdown(Shutdown::Both);
        }
        drop(self.in_progress.lock().await);
    }
}

impl Gateway {
    /// For a process whose command line, if run again, starts the same gateway.
    pub fn allow_upgrades(&self, listeners: &Listeners) -> io::Result<()> {
        let [api, admin] =
            [&listeners.api, &listeners.admin].map(|it| it.as_fd().try_clone_to_owned());
        *self.upgrades.listeners.lock() = Some([api?, admin?]);
        Ok(())
    }

    /// Returns the id of the new process once it has taken over. On an error, which is also logged,
    /// this one goes on serving.
    pub async fn upgrade(self: &Arc<Self>, trigger: &'static str) -> Result<u32, ApiError> {
        let this = self.clone();
        // As a task, so that a caller that hangs up does not leave it half done.
        let upgrading = tokio::spawn(async move {
            let result = this.clone().try_upgrade().await;
            match &result {
                Ok(pid) => tracing::info!(trigger, pid, "a new process has taken over"),
                Err(cause) => tracing::error!(trigger, %cause, "cannot upgrade; nothing changes"),
            }
            if result.is_ok() {
                this.reloader.audit("upgrade", trigger).await;
            }
            result
        });
        let result = upgrading.await.unwrap_or_else(|error| Err(error.to_string()));
        result.map_err(|cause| ErrorCode::InvalidRequest.because(format!("not upgraded: {cause}")))
    }

    async fn try_upgrade(self: Arc<Self>) -> Result<u32, String> {
        let alone = self.upgrades.in_progress.clone().try_lock_owned();
        let _alone = alone.map_err(|_| "an upgrade is already under way")?;
        if std::process::id() == 1 {
            return Err("the container would end with this process; start a new container".into());
        } else if self.overlap.older_processes() + 1 >= MAX_OLD_PROCESSES {
            return Err("too many older processes are still finishing their requests".into());
        }
        // The new process reads the admin API's edits once, so none may come after that.
        let mut changes = self.reloader.pause().await;
        let this = self.clone();
        let handed_over = spawn_blocking(move || this.hand_over()).await;
        self.upgrades.starting.lock().take();
        let pid = handed_over.map_err(|error| error.to_string())??;
        changes.end();
        if changes.is_behind_file().await {
            let overlap = self.overlap.clone();
            tokio::spawn(async move {
                tokio::time::sleep(STALE_CONFIG_GRACE).await;
                overlap.mark_outdated();
            });
        }
        Ok(pid)
    }

    /// Blocks until the new process is ready or gone.
    fn hand_over(&self) -> Result<u32, String> {
        let is_over = "this process is shutting down, has been upgraded, or is a demo";
        self.save_learnt();
        let mut successor = {
            let listeners = self.upgrades.listeners.lock();
            let listeners = listeners.as_ref().ok_or(is_over)?;
            let successor = Successor::spawn(listeners)?;
            *self.upgrades.starting.lock() = successor.channel.socket().try_clone().ok();
            successor
        };
        successor.wait_until_started()?;

        // From here on, what changes goes to the new process, which saves it.
        let mut checkpointer = self.checkpointer.lock();
        let mut cursor = 0;
        let counts = self.overlap.all_counts(&mut cursor);
        successor.hand(&Message::Report(counts))?;
        self.upgrades.listeners.lock().take().ok_or(is_over)?;
        self.upgrades.starting.lock().take();
        *checkpointer = None;

        let (pid, channel) = successor.keep();
        // Only the main process may say so, and it must before it exits.
        systemd::notify(&format!("MAINPID={pid}"));
        self.enter(Phase::HandedOver);
        self.overlap.report_to_successor(channel, cursor);
        Ok(pid)
    }
}
