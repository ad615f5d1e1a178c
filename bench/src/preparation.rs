//! The commands that make a sandbox into a user's own snapshot. Both monitors run the same ones.

use std::io::Write;

use cinderbox_sandbox::{Command, Process, Result, printable};

use crate::{failure, workload};

pub struct Step {
    command: Command,
    input: Vec<u8>,
}

impl Step {
    pub fn new(argv: &[&str]) -> Self {
        Self { command: Command::new(argv), input: Vec::new() }
    }

    pub fn input(mut self, bytes: impl Into<Vec<u8>>) -> Self {
        self.command.stdin = true;
        Self { input: bytes.into(), ..self }
    }

    /// Has `start` begin the command in some guest, and fails unless it succeeds there.
    pub fn run(&self, start: impl FnOnce(&Command) -> Result<Process>) -> Result<()> {
        let mut process = start(&self.command)?;
        if let Some(mut stdin) = process.take_input() {
            let input = self.input.clone();
            workload::spawn(move || stdin.write_all(&input))?;
        }
        let output = process.output()?;
        if output.report.status == 0 {
            return Ok(());
        }
        let why = output.report.message.unwrap_or_else(|| printable(&[output.stdout, output.stderr].concat()));
        let line = printable(self.command.argv.join(" ".as_ref()).as_encoded_bytes());
        Err(failure(format!("`{line:.60}` failed in the guest: {}", why.trim_end()), ""))
    }
}
