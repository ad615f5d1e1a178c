//! Prepares a sandbox once, tries three branches from that point, and returns to it through a snapshot.

use std::time::Duration;

use cinderbox_sandbox::{Command, Options, Result, Sandbox, Settings, Store};

fn shell(sandbox: &Sandbox, script: &str) -> Result<String> {
    let output = sandbox.exec(&Command::new(["sh", "-c", script]))?.output()?;
    Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

pub fn main() -> Result<()> {
    let store = Store::open()?;
    // If this program fails half-way, its sandboxes still go away.
    let settings = Settings::default().ttl(Duration::from_secs(600));
    let sandbox = store.create(&Options::default(), &settings)?;
    shell(&sandbox, "printf prepared > /notes")?;
    let snapshot = format!("{}-prepared", sandbox.name());
    sandbox.save(&snapshot)?;

    for (number, branch) in (1..).zip(sandbox.fork(3)?) {
        println!("{}", shell(&branch, &format!("echo ', branch {number}' >> /notes; cat /notes"))?);
        branch.remove()?;
    }
    sandbox.remove()?;

    let options = Options::default().snapshot(&snapshot);
    let output = store.run(&options, &Command::new(["cat", "/notes"]))?.output()?;
    println!("{}", String::from_utf8_lossy(&output.stdout));
    store.remove_snapshot(&snapshot)
}
