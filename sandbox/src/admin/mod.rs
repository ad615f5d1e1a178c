//! Looking after a host and its store: `doctor` and `gc`.

mod doctor;
mod gc;

pub use self::gc::Collected;
