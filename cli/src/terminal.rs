//! The user's own terminal, for commands that run with `-t`.

use cinderbox_sandbox::TerminalSize;
use rustix::stdio;
use rustix::termios::{self, OptionalActions, Termios};

pub fn size() -> TerminalSize {
    let sizes = [stdio::stdout(), stdio::stdin(), stdio::stderr()].map(termios::tcgetwinsize);
    match sizes.into_iter().flatten().find(|size| size.ws_row > 0 && size.ws_col > 0) {
        Some(size) => TerminalSize { rows: size.ws_row, columns: size.ws_col },
        None => TerminalSize { rows: 24, columns: 80 },
    }
}

/// The user's `TERM` if images usually know it. Every other terminal of today understands xterm's codes.
pub fn kind() -> String {
    const COMMON: [&str; 7] = ["dumb", "linux", "screen", "tmux", "vt100", "vt220", "xterm"];
    let common = |kind: &String| COMMON.contains(&kind.strip_suffix("-256color").unwrap_or(kind));
    std::env::var("TERM").ok().filter(common).unwrap_or_else(|| "xterm-256color".into())
}

/// While this exists, every key goes to the guest's terminal as it is typed, Ctrl-C included.
pub struct RawMode(Option<Termios>);

impl RawMode {
    /// Does nothing if standard input is no terminal.
    pub fn enter() -> Self {
        let Ok(original) = termios::tcgetattr(stdio::stdin()) else { return Self(None) };
        // A panic aborts without dropping anything.
        let (saved, report_panic) = (original.clone(), std::panic::take_hook());
        std::panic::set_hook(Box::new(move |panic| {
            apply(&saved);
            report_panic(panic);
        }));
        let mut raw = original.clone();
        raw.make_raw();
        apply(&raw);
        Self(Some(original))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        self.0.iter().for_each(apply);
    }
}

/// It fails only on a terminal that has hung up.
fn apply(mode: &Termios) {
    let _ = rustix::io::retry_on_intr(|| termios::tcsetattr(stdio::stdin(), OptionalActions::Now, mode));
}
