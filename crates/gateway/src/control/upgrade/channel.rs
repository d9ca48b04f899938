//! The socket between two processes of a gateway: a line of JSON for each message.
//!
//! The two are of different releases, so a released name or meaning never changes. Each ignores the
//! fields that it does not know.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, ErrorKind, IoSlice, IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use serde::{Deserialize, Serialize};

/// Set for a process whose stdin is such a socket, to [`DETACH`] or [`TAKE_OVER`].
pub(super) const VARIABLE: &str = "TAILWISE_UPGRADE";
pub(super) const DETACH: &str = "detach";
pub(super) const TAKE_OVER: &str = "take-over";

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Message {
    Hello { pid: u32 },
    Started {},
    Failed { cause: String },
    Ready {},
    Report(Report),
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub(in crate::control) struct Report {
    /// The slots that the sender has taken, with those of the processes beyond it.
    pub tenant_slots: BTreeMap<u64, u32>,
    pub backend_slots: BTreeMap<u64, u32>,
    /// To add to rate limits: a tenant, requests and tokens.
    pub charges: Vec<(u64, f64, f64)>,
    /// Stored responses: a hash of the id, a tenant, a backend and a conversation.
    pub responses: Vec<(u128, u64, u64, Option<u64>)>,
    /// How many processes older than the sender still run.
    pub older_processes: u32,
    /// The gateway as a whole has been told to stop.
    pub is_stopping: bool,
    /// The sender or a newer process has changed its config or its drains since it started.
    pub has_changed: bool,
}

/// Every call blocks.
pub(in crate::control) struct Channel(BufReader<UnixStream>);

impl Channel {
    pub(super) fn new(socket: UnixStream) -> Self {
        Self(BufReader::new(socket))
    }

    pub(super) fn socket(&self) -> &UnixStream {
        self.0.get_ref()
    }

    pub(super) fn set_timeout(&self, timeout: Duration) -> io::Result<()> {
        self.socket().set_read_timeout(Some(timeout))?;
        self.socket().set_write_timeout(Some(timeout))
    }

    pub(super) fn send(&self, message: &Message) -> io::Result<()> {
        let mut line = serde_json::to_vec(message)?;
        line.push(b'\n');
        self.socket().write_all(&line)
    }

    pub(super) fn receive(&mut self) -> io::Result<Message> {
        let mut line = Vec::new();
        match self.0.read_until(b'\n', &mut line)? {
            0 => Err(ErrorKind::UnexpectedEof.into()),
            _ => Ok(serde_json::from_slice(&line)?),
        }
    }

    pub(super) fn receive_report(&mut self) -> io::Result<Report> {
        match self.receive()? {
            Message::Report(report) => Ok(report),
            _ => Err(ErrorKind::InvalidData.into()),
        }
    }

    /// They go with one byte, which must be the first that this end sends.
    pub(super) fn send_listeners(&self, listeners: &[OwnedFd; 2]) -> io::Result<()> {
        let listeners = listeners.each_ref().map(AsFd::as_fd);
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&listeners));
        sendmsg(self.socket(), &[IoSlice::new(&[0])], &mut control, SendFlags::empty())?;
        Ok(())
    }

    pub(super) fn receive_listeners(&self) -> io::Result<[OwnedFd; 2]> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        recvmsg(self.socket(), &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::empty())?;
        let Some(RecvAncillaryMessage::ScmRights(received)) = control.drain().next() else {
            return Err(ErrorKind::UnexpectedEof.into());
        };
        // Unlike the originals, copies are closed in the programs that this process runs.
        let copies: Vec<_> = received.map(|it| it.try_clone()).collect::<io::Result<_>>()?;
        copies.try_into().map_err(|_| ErrorKind::InvalidData.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_keep_their_released_form() {
        for line in [
            r#"{"hello":{"pid":7}}"#,
            r#"{"started":{}}"#,
            r#"{"failed":{"cause":"no"}}"#,
            r#"{"ready":{}}"#,
            r#"{"report":{"tenant_slots":{"18446744073709551615":2},"backend_slots":{"3":4},"charges":[[5,1.0,-6.5]],"responses":[[340282366920938463463374607431768211455,8,9,null]],"older_processes":1,"is_stopping":true,"has_changed":true}}"#,
        ] {
            let from_a_later_release = line.replacen(":{", r#":{"new":0,"#, 1).replace(",}", "}");
            let message: Message = serde_json::from_str(&from_a_later_release).unwrap();
            assert_eq!(serde_json::to_string(&message).unwrap(), line);
        }
    }
}
