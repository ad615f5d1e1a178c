//! Runs Python in a fresh sandbox.

use std::time::Duration;

use cinderbox_sandbox::{Command, Options, Result, Store};

pub fn main() -> Result<()> {
    let options = Options::default().pids(64);
    let command = Command::new(["python3", "-c", "print(6 * 7)"]).timeout(Duration::from_secs(60));
    let output = Store::open()?.run(&options, &command)?.output()?;
    print!("{}", String::from_utf8_lossy(&output.stdout));
    println!("ended with status {}", output.report.status);
    Ok(())
}
