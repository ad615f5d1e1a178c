//! A released binary makes something, and today's binary takes it over. `scripts/test-upgrade` runs these tests.
//!
//! Every command is today's, unless it is marked `by_release` or comes from the module `release`.

mod counter;
#[path = "../e2e/harness.rs"]
#[allow(dead_code, unused_imports, reason = "only the end-to-end tests use all of it")]
mod harness;
#[path = "../fixtures/oci.rs"]
#[allow(dead_code, reason = "the native tests use the rest")]
mod oci;
mod release;
mod running;
mod served;
mod stored;

use serde_json::Value;

/// Asserts that today's JSON has all that the release's had. Objects may have gained fields.
#[track_caller]
fn assert_keeps(today: &Value, released: &Value) {
    assert!(keeps(today, released), "the release said {released:#}\nand today's binary says {today:#}");
}

fn keeps(today: &Value, released: &Value) -> bool {
    match (today, released) {
        (Value::Object(today), Value::Object(released)) => {
            released.iter().all(|(name, old)| today.get(name).is_some_and(|new| keeps(new, old)))
        }
        (Value::Array(today), Value::Array(released)) => {
            today.len() == released.len() && today.iter().zip(released).all(|(new, old)| keeps(new, old))
        }
        _ => today == released,
    }
}
