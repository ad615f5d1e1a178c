//! The warning that a placeholder has left the sandbox as it was.

use std::fmt::{self, Display};

use cinderbox_relay::wire::Place;

use crate::audit::{Event, Text};
use crate::types::policy::Target;

/// It displays as one line that is safe to print.
pub(crate) struct Unreplaced {
    pub variable: String,
    pub target: Target,
    pub port: u16,
    pub place: Place,
}

impl Unreplaced {
    pub fn event(&self) -> Event {
        let (variable, host) = (Text::new(&self.variable), Text::new(self.target.to_string()));
        Event::UnreplacedPlaceholder { variable, host, port: self.port, reason: Text::new(self.reason()) }
    }

    fn reason(&self) -> &'static str {
        match self.place {
            Place::Url => "it was in the URL, where only a secret with `query = true` in a policy file is replaced",
            Place::Header => "the secret is for another host",
            Place::Body => "it was in a request's body, where nothing is replaced",
            Place::ClearText => "it was sent without TLS",
        }
    }
}

impl Display for Unreplaced {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (variable, place, reason) = (&self.variable, self.target.with_port(self.port), self.reason());
        write!(f, "warning: {place} got the placeholder of {variable} and not its value: {reason}")
    }
}
