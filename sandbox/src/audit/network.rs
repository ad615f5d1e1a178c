//! What the log says of grants, connections and denials.

use serde::Serialize;

use super::event::{Event, List, Text};
use crate::egress::Denial;
use crate::{Grants, Rule};

/// For each list of grants. They are printable ASCII, so escapes add nothing.
const MAX_LIST: usize = 12 << 10;

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Direction {
    Out,
    /// Through a published port.
    In,
}

/// Grants, without the secrets' values.
#[derive(Serialize)]
pub struct Granted {
    allow: List,
    secrets: List,
    ports: List,
    workspace: Option<Text>,
}

impl Granted {
    pub fn new(grants: &Grants) -> Self {
        let workspace = grants.workspace.as_ref().map(|path| Text::new(path.as_os_str().as_encoded_bytes()));
        Self { allow: list(&grants.allow), secrets: list(&grants.secrets), ports: list(&grants.ports), workspace }
    }
}

impl Event {
    pub fn rules(allow: &[Rule]) -> Self {
        Self::Rules { allow: list(allow) }
    }

    pub fn denial(denial: &Denial) -> Self {
        let (host, port, reason) = (Text::new(denial.target.to_string()), denial.port, Text::new(denial.reason()));
        match denial.is_by_policy() {
            true => Self::Denial { host, port, reason, allow: denial.allow().map(Text::new) },
            false => Self::ConnectionFailure { host, port, reason },
        }
    }
}

fn list(grants: &[impl ToString]) -> List {
    let words: Vec<_> = grants.iter().map(ToString::to_string).collect();
    List::new(words.iter().map(String::as_bytes), MAX_LIST)
}
