//! Named sandboxes.

use rustix::process::{Pid, Signal};
use serde_json::Value;

use super::{Call, Home, wait_until};

/// A sandbox that is removed when dropped.
pub struct Guest<'a> {
    pub home: &'a Home,
    pub name: String,
}

impl Home {
    #[track_caller]
    pub fn create(&self, options: &[&str]) -> Guest<'_> {
        self.guest(self.cinderbox(&[&["create"], options].concat()).ok().trim())
    }

    /// Takes charge of a sandbox that exists.
    pub fn guest(&self, name: &str) -> Guest<'_> {
        Guest { home: self, name: name.into() }
    }

    #[track_caller]
    pub fn json(&self, arguments: &[&str]) -> Value {
        serde_json::from_str(&self.cinderbox(&[arguments, &["--json"]].concat()).ok()).unwrap()
    }

    /// The names in a listing.
    #[track_caller]
    pub fn names(&self, listing: &[&str]) -> Vec<String> {
        self.json(listing).as_array().unwrap().iter().map(|entry| entry["name"].as_str().unwrap().into()).collect()
    }
}

impl<'a> Guest<'a> {
    pub fn exec(&self, options: &[&str], argv: &[&str]) -> Call {
        self.home.cinderbox(&[&["exec"], options, &[&self.name, "--"], argv].concat())
    }

    /// Runs `script` with bash, asserts success, and returns its output.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.exec(&[], &["bash", "-ec", script]).ok()
    }

    /// Starts a Python program in the background, and waits until it has printed a line.
    #[track_caller]
    pub fn start_python(&self, program: &str) {
        let script = r#"mkfifo /ready; python3 -uc "$0" >/ready & read -r </ready; rm /ready"#;
        self.exec(&[], &["bash", "-ec", script, program]).ok();
    }

    #[track_caller]
    pub fn save(&self, snapshot: &str) {
        self.home.cinderbox(&["snapshot", "save", &self.name, snapshot]).ok();
    }

    #[track_caller]
    pub fn fork(&self, count: usize) -> Vec<Guest<'a>> {
        let names = self.home.cinderbox(&["fork", &self.name, "-n", &count.to_string()]).ok();
        names.lines().map(|name| self.home.guest(name)).collect()
    }

    #[track_caller]
    pub fn inspect(&self) -> Value {
        self.home.json(&["inspect", &self.name])
    }

    /// The process id of its `monitor` or its `supervisor`.
    #[track_caller]
    pub fn pid(&self, role: &str) -> Pid {
        Pid::from_raw(self.inspect()[format!("{role}_pid")].as_i64().unwrap().try_into().unwrap()).unwrap()
    }

    #[track_caller]
    pub fn signal(&self, role: &str, signal: Signal) {
        rustix::process::kill_process(self.pid(role), signal).unwrap();
    }

    /// Runs a command of cinderbox that takes its name, and then `options`.
    pub fn call(&self, command: &str, options: &[&str]) -> Call {
        self.home.cinderbox(&[&[command, &self.name], options].concat())
    }

    /// A field of its `stats`.
    #[track_caller]
    pub fn stat(&self, field: &str) -> f64 {
        self.home.json(&["stats", &self.name])[0][field].as_f64().unwrap()
    }

    /// Returns the reason.
    #[track_caller]
    pub fn wait_until_dead(&self) -> String {
        wait_until("the sandbox is dead", || self.inspect()["state"] == "dead");
        self.inspect()["reason"].as_str().unwrap().into()
    }
}

impl Drop for Guest<'_> {
    fn drop(&mut self) {
        self.home.cinderbox(&["rm", "--force", &self.name]).finish();
    }
}
