//! `cinderbox doctor`.

use cinderbox_sandbox::{Result, Store, Verdict};

use crate::{FAILURE, emulate, output};

pub fn run(full: bool, json: bool) -> Result<u8> {
    let store = Store::open()?;
    let checks = if full {
        emulate::refuse("doctor --full")?;
        store.doctor_with_guests()
    } else if emulate::is_wanted(false)? {
        store.doctor_emulated()
    } else {
        store.doctor()
    };
    if json {
        output::print_json(&checks)?;
    } else {
        for check in &checks {
            let verdict = match check.verdict {
                Verdict::Ok => "ok",
                Verdict::Warning => "warn",
                _ => "FAIL",
            };
            output::print(format_args!(
                "{verdict:<5}{:<16}{}",
                check.name,
                check.detail.replace("\n  ", &format!("\n{:21}", ""))
            ))?;
        }
    }
    Ok(if checks.iter().any(|check| check.verdict == Verdict::Failure) { FAILURE } else { 0 })
}
