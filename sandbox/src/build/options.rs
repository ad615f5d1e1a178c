//! How an image is built.

use std::fmt;
use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::cancellation::Cancellation;
use super::log::Lines;
use crate::base::{Error, Result};
use crate::types::Options;

/// What [`Store::build_image`](crate::Store::build_image) needs beyond the context. Begin with
/// `BuildOptions::default()` and set what you need.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct BuildOptions {
    /// The context's `Dockerfile` or `Containerfile` if unset.
    pub dockerfile: Option<PathBuf>,
    /// The values of ARG lines, by name.
    pub build_args: Vec<(String, String)>,
    /// The stage to store; the last if unset.
    pub target: Option<String>,
    /// Do every step again.
    pub no_cache: bool,
    /// The time limit of each RUN line.
    pub timeout: Option<Duration>,
    /// The size, limits, hosts and secrets of each RUN line's sandbox. It has 2 GiB of memory and 16 GiB of disk if
    /// they are unset. A workspace and published ports are left out.
    pub machine: Options,
    listener: Option<Arc<Listener>>,
    /// Set if the build is for a server's client.
    pub(super) client: Option<Cancellation>,
}

type Listener = dyn Fn(&str) + Send + Sync;

impl BuildOptions {
    /// Tells `listener` of each step and of what it prints, in lines that are safe to print.
    pub fn on_log(&mut self, listener: impl Fn(&str) + Send + Sync + 'static) {
        self.listener = Some(Arc::new(listener));
    }

    /// Makes it a build for a server's client, whose log tells nothing of the host's network.
    #[doc(hidden)]
    pub fn for_client(&mut self, cancellation: Cancellation) {
        self.client = Some(cancellation);
    }

    /// Logs what is written to it as a command's output.
    #[doc(hidden)]
    pub fn output(&self) -> impl Write + '_ {
        Lines::new(|line| self.log(line))
    }

    pub(super) fn log(&self, line: &str) {
        if let Some(listener) = &self.listener {
            listener(line);
        }
    }

    pub(super) fn checked_machine(&self) -> Result<Options> {
        let mut machine = self.machine.clone();
        let refused = [
            (machine.image.is_some(), "--image", "name the image in a FROM line"),
            (machine.snapshot.is_some(), "--from", "make an image with `cinderbox commit`, and name that in FROM"),
            (!machine.mounts.is_empty(), "--mount", "write RUN --mount=from=IMAGE,target=PATH"),
        ];
        if let Some((_, option, remedy)) = refused.iter().find(|(is_given, ..)| *is_given) {
            return Err(Error::invalid(format!("a build takes no {option}"), remedy));
        }
        // A policy file may serve runs too.
        if machine.grants.workspace.take().is_some() | !std::mem::take(&mut machine.grants.ports).is_empty() {
            machine.warn(&["a build has no workspace and publishes no port, so those grants are left out".into()]);
        }
        machine.memory = machine.memory.or(Some(2 << 30));
        machine.disk = machine.disk.or(Some(16 << 30));
        machine.cold = true;
        machine.shape().map(|_| machine)
    }
}

impl fmt::Debug for BuildOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BuildOptions").field("dockerfile", &self.dockerfile).finish_non_exhaustive()
    }
}
