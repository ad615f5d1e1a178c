//! Container images: from a registry or an archive into EROFS.

mod accounts;
mod browse;
mod builder;
mod entry;
mod erofs;
mod error;
mod folder;
mod layer;
mod limits;
pub mod source;
mod tree;

pub use builder::Builder;
pub use entry::{Entry, Kind, Status};
pub use error::{Error, ErrorKind, Result};
pub use layer::read_entries;
pub use limits::Limits;
pub use tree::split as split_path;
