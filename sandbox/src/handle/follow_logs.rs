//! Following a sandbox's own logs. Its supervisor tells only their ends, so each look is compared with the last.

use std::ops::ControlFlow;
use std::time::Duration;

use super::{Logs, Sandbox, SandboxState};

const INTERVAL: Duration = Duration::from_millis(250);
const GAP: &str = "[some lines were dropped before they could be read]\n";

impl Sandbox {
    /// Gives `receive` the [`logs`](Self::logs) and then, a few times a second, the lines that they have gained, if any.
    /// It returns when the sandbox has ended or stopped, or `receive` breaks off. It keeps no idle sandbox running.
    pub fn follow_logs<B>(&self, mut receive: impl FnMut(&Logs) -> ControlFlow<B>) -> ControlFlow<B> {
        let (mut console, mut monitor, mut network) = (Seen::default(), Seen::default(), Seen::default());
        loop {
            let is_last = self.look().0 != SandboxState::Running;
            let logs = self.logs();
            receive(&Logs {
                console: console.advance(&logs.console, is_last),
                monitor: monitor.advance(&logs.monitor, is_last),
                network: network.advance(&logs.network, is_last),
            })?;
            if is_last {
                return ControlFlow::Continue(());
            }
            std::thread::sleep(INTERVAL);
        }
    }
}

/// The end of one log, as far as it has been passed on.
#[derive(Default)]
struct Seen(String);

impl Seen {
    /// What is new in `log`. An unfinished line waits for its end, unless this `is_last` look.
    fn advance(&mut self, log: &str, is_last: bool) -> String {
        let log = if is_last { log } else { &log[..log.rfind('\n').map_or(0, |end| end + 1)] };
        // A supervisor that has died leaves an older copy, and a removed sandbox none.
        if self.0.starts_with(log) {
            return String::new();
        }
        // A log that has lost its beginning may have been cut within a line.
        let whole_lines = log.split_once('\n').map_or("", |(_, rest)| rest);
        let new = match log.strip_prefix(&self.0) {
            Some(new) => new.to_owned(),
            None => match overlap(self.0.as_bytes(), whole_lines.as_bytes()) {
                0 => [GAP, log].concat(),
                len => whole_lines[len..].to_owned(),
            },
        };
        log.clone_into(&mut self.0);
        new
    }
}

/// The length of the longest end of `old` with which `new` begins. This is Knuth-Morris-Pratt, because the guest
/// chooses the text.
fn overlap(old: &[u8], new: &[u8]) -> usize {
    let extend = |borders: &[usize], mut len: usize, byte: u8| {
        while len > 0 && new.get(len) != Some(&byte) {
            len = borders[len - 1];
        }
        len + usize::from(new.get(len) == Some(&byte))
    };
    let mut borders = vec![0; new.len()];
    for index in 1..new.len() {
        borders[index] = extend(&borders, borders[index - 1], new[index]);
    }
    old.iter().fold(0, |len, &byte| extend(&borders, len, byte))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_line_is_passed_on_once_while_the_log_grows_and_loses_its_beginning() {
        let mut seen = Seen::default();
        assert_eq!(seen.advance("one\ntw", false), "one\n");
        assert_eq!(seen.advance("one\ntwo\ntwo\n", false), "two\ntwo\n");
        assert_eq!(seen.advance("one\n", false), "");
        assert_eq!(seen.advance("e\ntwo\ntwo\ntwo\n\u{e9}\n", false), "two\n\u{e9}\n");
        assert_eq!(seen.advance("eight\nnine\n", false), format!("{GAP}eight\nnine\n"));
        assert_eq!(seen.advance("eight\nnine\nte", true), "te");
    }
}
