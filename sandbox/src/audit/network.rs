//! What the log says of grants and connections.

use std::time::Duration;

use serde::Serialize;

use super::event::{Event, List, Text};
use crate::types::{Grants, Port, Rule};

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

    pub fn update(allow: &[Rule], ports: &[Port], ttl: Option<Duration>) -> Self {
        Self::Update { allow: list(allow), ports: list(ports), ttl }
    }
}

fn list(grants: &[impl ToString]) -> List {
    let words: Vec<_> = grants.iter().map(ToString::to_string).collect();
    List::new(words.iter().map(String::as_bytes), MAX_LIST)
}
