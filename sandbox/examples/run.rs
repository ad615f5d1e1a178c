//! Runs Python in a fresh sandbox.

use cinderbox_sandbox::{Command, Options, Result, Store};

pub fn main() -> Result<()> {
    let command = Command::new(["python3", "-c", "print(6 * 7)"]);
    let output = Store::open()?.run(&Options::default(), &command)?.output()?;
    print!("{}", String::from_utf8_lossy(&output.stdout));
    println!("ended with status {}", output.report.status);
    Ok(())
}
