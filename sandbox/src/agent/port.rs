//! A connection to a server in the guest.

use std::io;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use cinderbox_protocol::frame::{self, Kind};
use cinderbox_protocol::{MAX_QUESTION, Reply, Request};

use super::{Connection, Transport, refusal, unexpected};
use crate::base::Result;

/// `None` if nothing listens at `port`.
pub fn connect(transport: &Arc<dyn Transport>, port: u16) -> Result<Option<UnixStream>> {
    // The agent hangs up on a closed port, and asking for the cause of that would take seconds.
    let connection = Connection::request(transport, Request::Reach { port })?.undiagnosed();
    // This reads one frame exactly, because the server's own bytes follow it.
    let (mut socket, mut payload) = (connection.socket().clone(), Vec::new());
    let reply = frame::read(&mut socket, MAX_QUESTION, &mut payload).and_then(|kind| match kind {
        Kind::Message => frame::decode(&payload),
        other => Err(unexpected(&other)),
    });
    let stream = match reply {
        Ok(Reply::Done) => socket.socket.try_clone(),
        Ok(Reply::Failed { kind, message }) => return Err(refusal(kind, &message)),
        Ok(other) => Err(unexpected(&other)),
        Err(symptom) => Err(symptom),
    };
    match stream {
        Err(symptom) if matches!(symptom.kind(), io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset) => {
            Ok(None)
        }
        stream => stream.map(Some).map_err(|symptom| connection.explain(&symptom)),
    }
}
