//! A private store for a server.

use super::Home;
use super::api::{self, Server};

/// Its sandboxes are removed when it is dropped, since a server leaves them running.
pub struct Served(pub Home);

impl Served {
    pub fn new() -> Self {
        Self(Home::with_template())
    }

    #[track_caller]
    pub fn serve(&self, options: &[&str]) -> Server {
        // The host may have less memory than the guests could use.
        Server::start(api::command("cinderbox", self.0.root(), &[&["--max-memory", "64G"], options].concat()))
    }

    /// The names in one of the store's folders.
    pub fn stored(&self, folder: &str) -> Vec<String> {
        let entries = std::fs::read_dir(self.0.root().join(folder)).into_iter().flatten().flatten();
        let mut names: Vec<_> = entries.map(|entry| entry.file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        self.stored("sandboxes").iter().for_each(|name| drop(self.0.guest(name)));
    }
}
