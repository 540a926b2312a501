//! Lets a command clean up before it is ended.

use std::io;

use tokio::signal::unix::{SignalKind, signal};

/// From this call on, Ctrl-C, SIGTERM and the SIGHUP of a dropped SSH connection no longer end the process. They
/// complete the future instead.
pub fn interruption() -> io::Result<impl Future<Output = ()>> {
    let [interrupt, terminate, hangup] =
        [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()].map(signal);
    let (mut interrupt, mut terminate, mut hangup) = (interrupt?, terminate?, hangup?);
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
            _ = hangup.recv() => {}
        }
    })
}
