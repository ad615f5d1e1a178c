//! A running sandbox, as the sandbox API sees it.

use std::collections::BTreeMap;
use std::time::Duration;

use cinderbox_sandbox::Sandbox;

use crate::envd;

/// A resume, a fork and a restart of the server each make a new one, around a guest that may have processes already.
pub struct RunningSandbox {
    /// It has no defaults of its own: each command gets them from the fields below.
    pub sandbox: Sandbox,
    /// Variables for every command.
    pub env: BTreeMap<String, String>,
    /// The user of requests that name none. If unset, the image's.
    pub user: Option<String>,
    /// The folder of commands that name none. If unset, the image's.
    pub workdir: Option<String>,
    /// The operator's time limit for each command.
    pub command_timeout: Option<Duration>,
    pub envd: envd::State,
}

impl RunningSandbox {
    /// The folder of `user`'s commands that name none. An empty one means that user's home.
    pub fn workdir_of(&self, user: Option<&str>) -> Option<&str> {
        match self.workdir.as_deref() {
            // As with E2B, a folder that a template has chosen is every user's.
            None | Some("/home/user") if user != self.user.as_deref() => Some(""),
            workdir => workdir,
        }
    }
}
