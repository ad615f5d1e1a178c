//! `/metrics`, in Prometheus's text format.

use std::collections::BTreeMap;
use std::fmt::{Display, Write};
use std::sync::Mutex;
use std::time::Duration;

use cinderbox_sandbox::{SandboxState, Stats};

use crate::fleet::Census;
use crate::lock;

type ApiAndStatus = (&'static str, u16);

#[derive(Default)]
pub struct Metrics {
    /// For each API and status: how many requests, and their time to the reply's head.
    requests: Mutex<BTreeMap<ApiAndStatus, (u64, Duration)>>,
}

impl Metrics {
    pub fn count(&self, api: &'static str, status: u16, time: Duration) {
        let mut requests = lock(&self.requests);
        let (count, total) = requests.entry((api, status)).or_default();
        (*count, *total) = (*count + 1, *total + time);
    }

    pub fn render(&self, census: &Census, stats: &[Stats], connections: usize) -> String {
        let (requests, mut page) = (lock(&self.requests).clone(), Page::default());
        let labels = |(api, status): &(&str, u16)| format!(r#"{{api="{api}",status="{status}"}}"#);
        let counts = requests.iter().map(|(key, (count, _))| (labels(key), count));
        page.family("requests_total", "Requests that were answered", counts);
        let times = requests.iter().map(|(key, (_, time))| (labels(key), time.as_secs_f64()));
        page.family("request_seconds_total", "Their time until the reply began", times);
        page.single("connections", "Open connections", connections);

        let states = [("running", census.running), ("paused", census.paused)];
        let states = states.map(|(state, count)| (format!(r#"{{state="{state}"}}"#), count));
        page.family("sandboxes", "Sandboxes that clients own", states);
        page.single("snapshots", "Snapshots that clients own", census.snapshots);
        // A template's name has neither quotes nor backslashes.
        let ready = census.ready.iter().map(|(name, count)| (format!(r#"{{template="{name}"}}"#), count));
        page.family("pool_ready", "Sandboxes that wait in a pool", ready);
        page.single("pool_claims_total", "Sandboxes that came from a pool", census.claims);
        page.single("pool_misses_total", "Sandboxes whose pool was empty", census.misses);
        page.single("guests", "Running, starting and pooled sandboxes", census.used.guests);
        page.single("guests_limit", "The cap on those", census.caps.guests);
        page.single("guest_memory_bytes", "Their memory", census.used.memory);
        page.single("guest_memory_limit_bytes", "The cap on that", census.caps.memory);
        page.single("log_lines_dropped_total", "Log lines that found no room", crate::log::dropped());

        page.of_each(stats, "running", "1 if it runs, and 0 if it is paused", |it| {
            u8::from(it.state == SandboxState::Running)
        });
        page.of_each(stats, "cpu_seconds_total", "The CPU time of its vCPUs and devices", |it| it.cpu.as_secs_f64());
        page.of_each(stats, "memory_bytes", "Its monitor's resident memory, shared pages included", |it| {
            it.memory_bytes
        });
        page.of_each(stats, "private_memory_bytes", "The part of that which it has alone", |it| {
            it.private_memory_bytes
        });
        page.of_each(stats, "memory_limit_bytes", "The size of its guest's memory", |it| it.memory_limit_bytes);
        page.of_each(stats, "disk_bytes", "The room in the store that its removal would free", |it| it.disk_bytes);
        page.of_each(stats, "sent_bytes_total", "What its connections have carried out", |it| it.sent_bytes);
        page.of_each(stats, "received_bytes_total", "What its connections have carried in", |it| it.received_bytes);
        page.0
    }
}

#[derive(Default)]
struct Page(String);

impl Page {
    fn single(&mut self, name: &str, help: &str, value: impl Display) {
        self.family(name, help, [(String::new(), value)]);
    }

    fn of_each<T: Display>(&mut self, stats: &[Stats], name: &str, help: &str, value: impl Fn(&Stats) -> T) {
        // A sandbox's name has neither quotes nor backslashes.
        let samples = stats.iter().map(|it| (format!(r#"{{sandbox="{}"}}"#, it.name), value(it)));
        self.family(&format!("sandbox_{name}"), help, samples);
    }

    fn family(&mut self, name: &str, help: &str, samples: impl IntoIterator<Item = (String, impl Display)>) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let _ = writeln!(self.0, "# HELP cinderbox_{name} {help}.\n# TYPE cinderbox_{name} {kind}");
        for (labels, value) in samples {
            let _ = writeln!(self.0, "cinderbox_{name}{labels} {value}");
        }
    }
}
