//! One JSON object a line, on standard error. No caller passes a key, a token, a query or a body.

use std::io::Write;
use std::time::UNIX_EPOCH;

use chrono::{DateTime, SecondsFormat};
use cinderbox_sandbox::printable_json;
use serde_json::Value;

pub fn info(event: &'static str, fields: Value) {
    write("info", event, &fields);
}

pub fn warning(event: &'static str, fields: Value) {
    write("warning", event, &fields);
}

fn write(level: &str, event: &str, fields: &Value) {
    let mut line = format!(r#"{{"time":"{}","level":"{level}","event":"{event}""#, timestamp(now()));
    for (name, value) in fields.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null()) {
        line += &format!(r#","{name}":{value}"#);
    }
    // A full disk or a closed pipe must not stop the server.
    let _ = std::io::stderr().write_all((printable_json(&line) + "}\n").as_bytes());
}

/// Milliseconds since 1970.
pub fn now() -> i64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_millis().try_into().unwrap_or(i64::MAX)
}

/// A time from [`now`], as RFC 3339 writes it.
pub fn timestamp(time: i64) -> String {
    DateTime::from_timestamp_millis(time).unwrap_or_default().to_rfc3339_opts(SecondsFormat::Millis, true)
}
