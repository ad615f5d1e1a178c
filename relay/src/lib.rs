//! The relay: it carries a sandbox's outgoing connections, and is the only code that parses what the guest sends there.
//!
//! It runs jailed, in a process of its own. The supervisor checks and dials each connection, and then hands over both
//! of its sockets as [`wire`] describes. The relay can open nothing itself, and never gets the CA's key.

mod connection;
mod exchange;
mod guest_end;
mod http1;
mod http2;
mod inspect;
mod jail;
mod link;
mod mask;
mod masked;
pub mod probes;
mod process;
mod proxy;
mod streams;
mod substitute;
pub mod target;
mod tls;
mod unreplaced;
pub mod wire;

pub use self::guest_end::GuestEnd;
pub use self::process::serve;
pub use self::proxy::Proxy;
pub use self::streams::{Metered, Stream, Traffic};
pub use self::tls::Verifier;

/// How long a dial, a handshake or the rest of the first bytes may take.
pub const TIMEOUT: std::time::Duration = std::time::Duration::from_secs(30);

/// The system's words for `error`, without the number.
pub fn describe(error: &std::io::Error) -> String {
    let text = error.to_string();
    match text.rsplit_once(" (os error ") {
        Some((words, _)) => words[..1].to_lowercase() + &words[1..],
        None => text,
    }
}

/// What these locks guard stays consistent if a thread panics.
pub fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
