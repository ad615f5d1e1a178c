//! `run --trace`: a run in Chrome's trace format, which Perfetto and `chrome://tracing` show.

use std::time::Duration;

use cinderbox_sandbox::Trace;
use serde_json::{Value, json};

/// A run that never started gives a trace with no spans.
pub fn chrome(trace: Option<&Trace>) -> Value {
    let nothing = Trace::default();
    let Trace { phases, steps, counters, .. } = trace.unwrap_or(&nothing);
    let micros = |time: Duration| time.as_nanos() as f64 / 1000.0;
    let mut events = Vec::new();
    for (id, track, spans) in [(1, "supervisor", phases), (2, "monitor", steps)] {
        events.push(json!({"ph": "M", "name": "process_name", "pid": id, "tid": id, "args": {"name": track}}));
        events.extend(spans.iter().map(|span| {
            let (start, length) = (micros(span.start), micros(span.end - span.start));
            json!({"ph": "X", "name": span.name, "cat": track, "pid": id, "tid": id, "ts": start, "dur": length})
        }));
    }
    json!({"traceEvents": events, "displayTimeUnit": "ms", "otherData": {"kvm": counters}})
}
