//! For fuzzers: the parsers of what crosses a guest's connections.

use crate::inspect::{self, FirstBytes};
use crate::mask::Masker;
use crate::target::Target;

/// The host in its normal spelling, if `text` is one.
pub fn parse_target(text: &[u8]) -> Option<String> {
    Target::new(text).ok().map(|target| target.to_string())
}

/// None if it takes more bytes to tell.
pub fn hosts_asked_for(bytes: &[u8]) -> Option<Result<Vec<String>, &'static str>> {
    match inspect::read(bytes) {
        FirstBytes::Undecided | FirstBytes::Incomplete => None,
        FirstBytes::Tls(hosts) | FirstBytes::Http(hosts) => Some(Ok(hosts.iter().map(Target::to_string).collect())),
        FirstBytes::Other => Some(Ok(Vec::new())),
        FirstBytes::Unreadable(cause) => Some(Err(cause)),
    }
}

/// What is given out after each chunk, and at the end.
pub fn mask(values: &[Vec<u8>], chunks: &[Vec<u8>]) -> Vec<Vec<u8>> {
    let mut masker = Masker::new(values.iter().map(Vec::as_slice));
    let mut given: Vec<_> = chunks.iter().map(|chunk| masker.push(chunk)).collect();
    given.push(masker.release());
    given
}
