//! Asking a guest what it uses.

use std::sync::Arc;

use cinderbox_protocol::{Failure, GuestUsage, Reply, Request};

use super::{Connection, Frame, Transport};
use crate::base::Result;

/// Nothing, if its agent is too old to tell.
pub fn ask(transport: &Arc<dyn Transport>) -> Result<Option<GuestUsage>> {
    let mut connection = Connection::request(transport, Request::Usage)?;
    match connection.frame()? {
        Frame::Reply(Reply::Usage(usage)) => Ok(Some(usage)),
        Frame::Reply(Reply::Failed { kind: Failure::Unsupported, .. }) => Ok(None),
        other => Err(connection.error_for(other)),
    }
}
