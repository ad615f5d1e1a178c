//! Why the fleet did not do what it was asked.

use std::fmt::{self, Display};

pub type Result<T> = std::result::Result<T, FleetError>;

/// All but the last are worded for the client.
#[derive(Debug)]
pub enum FleetError {
    Invalid(String),
    NotFound(String),
    /// The state of the sandbox, or another request, is in the way.
    Conflict(String),
    /// One of the server's caps is reached.
    Full(String),
    /// With the name of the feature.
    Unsupported(String),
    /// It may work later.
    Unavailable(String),
    Stopping,
    /// Its remedy is for the operator.
    Library(cinderbox_sandbox::Error),
}

impl From<cinderbox_sandbox::Error> for FleetError {
    fn from(error: cinderbox_sandbox::Error) -> Self {
        Self::Library(error)
    }
}

impl Display for FleetError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Invalid(text)
            | Self::NotFound(text)
            | Self::Conflict(text)
            | Self::Full(text)
            | Self::Unavailable(text) => f.write_str(text),
            Self::Unsupported(feature) => write!(f, "{feature} is not supported"),
            Self::Stopping => f.write_str("the server is stopping"),
            Self::Library(error) => error.fmt(f),
        }
    }
}
