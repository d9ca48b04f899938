//! Tells systemd how the service is doing, as `sd_notify(3)` does.

use std::os::unix::net::UnixDatagram;

/// It does nothing unless systemd has asked for it.
pub(super) fn notify(state: &str) {
    let Some(path) = std::env::var_os("NOTIFY_SOCKET") else { return };
    let sent = UnixDatagram::unbound().and_then(|socket| socket.send_to(state.as_bytes(), &path));
    if let Err(error) = sent {
        tracing::warn!(state, %error, "cannot notify systemd through NOTIFY_SOCKET");
    }
}
