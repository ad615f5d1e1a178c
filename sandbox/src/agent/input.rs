//! A process's standard input, and how it ends.
//!
//! A pipe is closed. A terminal cannot be, so the agent types the end-of-file character instead. That ends only one
//! read, and is lost if the program changes the terminal's mode first, as every line editor does. So the host has it
//! typed again and again until the process ends, which works with every agent.

use std::fmt;
use std::io::{self, Write};
use std::sync::Weak;
use std::time::Duration;

use cinderbox_protocol::Bytes;
use cinderbox_protocol::frame::{self, Kind};

use super::TimedSocket;

const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// A process's standard input. Dropping it ends the input. On a terminal, that types Ctrl-D until the process ends.
pub struct Input {
    socket: TimedSocket,
    frame: Vec<u8>,
    /// Present on a terminal. It can be upgraded while the process runs.
    terminal: Option<Weak<()>>,
    is_mid_line: bool,
    is_script: bool,
}

impl Input {
    pub(super) fn new(socket: TimedSocket, terminal: Option<Weak<()>>) -> Self {
        Self { socket, frame: Vec::new(), terminal, is_mid_line: false, is_script: false }
    }

    /// Ends an input that was whole. A last line without a newline may then get one, which runs it in a shell.
    #[doc(hidden)]
    pub fn end_script(mut self) {
        self.is_script = true;
    }
}

impl Write for Input {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let bytes = &bytes[..bytes.len().min(frame::MAX_PAYLOAD)];
        // An empty frame would end the input.
        if let Some(last) = bytes.last() {
            self.frame.clear();
            self.frame.extend_from_slice(&frame::header(Kind::Stdin, bytes.len()));
            self.frame.extend_from_slice(bytes);
            self.socket.write_all(&self.frame)?;
            self.is_mid_line = !b"\n\r".contains(last);
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl fmt::Debug for Input {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Input").finish_non_exhaustive()
    }
}

impl Drop for Input {
    fn drop(&mut self) {
        if send_end(&mut self.socket).is_ok()
            && let Some(running) = self.terminal.take()
        {
            let (socket, is_mid_line) = (self.socket.clone(), self.is_mid_line && self.is_script);
            let repeat = move || repeat_end(socket, &running, is_mid_line);
            let _ = std::thread::Builder::new().name("end of input".into()).spawn(repeat);
        }
    }
}

fn send_end(socket: &mut TimedSocket) -> io::Result<()> {
    socket.write_all(&frame::header(Kind::Stdin, 0))
}

fn repeat_end(mut socket: TimedSocket, running: &Weak<()>, mut is_mid_line: bool) -> io::Result<()> {
    let mut pause = FIRST_PAUSE;
    loop {
        std::thread::sleep(pause);
        if running.strong_count() == 0 {
            return Ok(());
        }
        // A line editor heeds Ctrl-D only on an empty line. The newline is echoed, so it is the last resort.
        if pause == LONGEST_PAUSE && std::mem::take(&mut is_mid_line) {
            socket.write_all(&[&frame::header(Kind::Stdin, 1)[..], b"\n"].concat())?;
        }
        send_end(&mut socket)?;
        pause = LONGEST_PAUSE.min(2 * pause);
    }
}

/// Whether `argv` starts a shell or an interpreter that has no script, and so can only wait for its input.
pub(super) fn only_prompts(argv: &[Bytes]) -> bool {
    const PROGRAMS: [&str; 11] = ["ash", "bash", "cat", "dash", "fish", "irb", "ksh", "node", "python", "sh", "zsh"];
    const WRAPPERS: [&str; 4] = ["dumb-init", "env", "sudo", "tini"];
    let names = argv
        .iter()
        .filter(|word| !word.starts_with(b"-"))
        .map(|word| String::from_utf8_lossy(word.rsplit(|byte| *byte == b'/').next().unwrap_or_default()));
    let mut names = names.skip_while(|name| WRAPPERS.contains(&&**name) || name.contains("entrypoint"));
    let is_version = |character: char| character.is_ascii_digit() || character == '.';
    names.next().is_some_and(|name| PROGRAMS.contains(&name.trim_end_matches(is_version))) && names.next().is_none()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_program_without_a_script_is_taken_for_a_prompt() {
        let prompts =
            |line: &str| only_prompts(&line.split(' ').map(|word| word.as_bytes().to_vec().into()).collect::<Vec<_>>());
        for line in ["bash", "/bin/sh -l", "python3.12 -q", "docker-entrypoint.sh node"] {
            assert!(prompts(line), "{line}");
        }
        for line in ["", "-", "top", "bash build.sh", "python3 -m http.server", "npm run dev", "vite --mode node"] {
            assert!(!prompts(line), "{line}");
        }
    }
}
