//! A TLS session with a proxy cannot be handed to the relay, so its bytes are copied to and from a socket that can.

use std::io;
use std::os::fd::OwnedFd;

use cinderbox_relay::Stream;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::task::JoinSet;

/// Dropping it ends the copying.
pub struct Bridge {
    upload: JoinSet<()>,
    _download: JoinSet<()>,
}

impl Bridge {
    pub fn to(stream: Box<dyn Stream>) -> io::Result<(OwnedFd, Self)> {
        let (ours, theirs) = UnixStream::pair()?;
        let ((mut from_relay, mut to_relay), (mut from_proxy, mut to_proxy)) =
            (ours.into_split(), tokio::io::split(stream));
        let (mut upload, mut download) = (JoinSet::new(), JoinSet::new());
        upload.spawn(async move {
            match tokio::io::copy(&mut from_relay, &mut to_proxy).await {
                Ok(_) => _ = to_proxy.shutdown().await,
                // The relay's next write then fails too.
                Err(_) => _ = rustix::net::shutdown(from_relay.as_ref(), rustix::net::Shutdown::Read),
            }
        });
        download.spawn(async move { _ = tokio::io::copy(&mut from_proxy, &mut to_relay).await });
        Ok((theirs.into_std()?.into(), Self { upload, _download: download }))
    }

    /// Returns once the proxy has all that was written to the socket, which must have been shut down.
    pub async fn flush(mut self) {
        self.upload.join_next().await;
    }
}
