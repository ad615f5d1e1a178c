//! From a Dockerfile to a [`Plan`].

use cinderbox_snapshot::Image;

use super::plan::Plan;
use crate::base::Result;

pub struct Request<'a> {
    /// What errors call the file.
    pub name: &'a str,
    pub text: &'a str,
    pub build_args: &'a [(String, String)],
    pub target: Option<&'a str>,
}

/// Also returns warnings for the user. `settings_of` is asked about each image that the plan names, and may pull it.
pub fn plan(_request: &Request, _settings_of: &mut dyn FnMut(&str) -> Result<Image>) -> Result<(Plan, Vec<String>)> {
    Ok((Plan { stages: Vec::new() }, Vec::new()))
}
