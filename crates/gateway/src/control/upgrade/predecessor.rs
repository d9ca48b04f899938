//! The old process, as the new one sees it while it starts.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use tailwise_config::Config;
use tokio::net::TcpListener;

use super::channel::{Channel, DETACH, Message, TAKE_OVER, VARIABLE};
use super::overlap::Overlap;
use super::successor::same_command;
use crate::server::{ListenError, bind};

/// Why this process was started.
pub enum Origin {
    /// By an operator or a service manager.
    Fresh,
    /// To take over from an older one.
    Upgrade(Predecessor),
    /// Only to launch the one that takes over, which is done. That one is thus adopted by the
    /// service manager, which sees it exit even while the old process still runs.
    Launcher,
}

pub struct Predecessor {
    channel: Channel,
    listeners: [Option<OwnedFd>; 2],
}

pub struct Listeners {
    pub api: TcpListener,
    pub admin: TcpListener,
}

impl Origin {
    pub fn find() -> io::Result<Self> {
        let Some(step) = std::env::var_os(VARIABLE) else { return Ok(Self::Fresh) };
        if step == DETACH {
            return same_command().env(VARIABLE, TAKE_OVER).spawn().map(|_| Self::Launcher);
        }
        let channel = Channel::new(io::stdin().as_fd().try_clone_to_owned()?.into());
        channel.send(&Message::Hello { pid: std::process::id() })?;
        let listeners = channel.receive_listeners()?.map(Some);
        Ok(Self::Upgrade(Predecessor { channel, listeners }))
    }
}

impl Predecessor {
    /// Tells it why this process cannot start.
    pub fn report_failure(self, cause: String) {
        drop(self.listeners);
        let _ = self.channel.send(&Message::Failed { cause });
    }

    /// Blocks until the old process has stopped accepting.
    pub(in crate::control) fn take_over(self, overlap: &Arc<Overlap>) -> io::Result<()> {
        let (mut channel, mut cursor) = (self.channel, 0);
        channel.send(&Message::Started {})?;
        overlap.take_in_all(channel.receive_report()?, &mut cursor);
        channel.send(&Message::Ready {})?;
        let first = channel.receive_report()?;
        overlap.answer_predecessor(channel, first, cursor);
        Ok(())
    }
}

impl Listeners {
    /// Takes each from the predecessor, unless the config has moved it to another address.
    pub fn open(
        config: &Config,
        predecessor: Option<&mut Predecessor>,
    ) -> Result<Self, ListenError> {
        let [api, admin] =
            predecessor.map(|it| std::mem::take(&mut it.listeners)).unwrap_or_default();
        let open = |inherited: Option<OwnedFd>, wanted: SocketAddr| {
            let is_wanted = |found: SocketAddr| {
                found.ip() == wanted.ip() && [0, found.port()].contains(&wanted.port())
            };
            let inherited = inherited.and_then(|socket| TcpListener::from_std(socket.into()).ok());
            let inherited = inherited.filter(|it| it.local_addr().is_ok_and(is_wanted));
            inherited.map_or_else(|| bind(wanted), Ok)
        };
        Ok(Self { api: open(api, config.listen)?, admin: open(admin, config.admin.listen)? })
    }
}
