//! Container images: from a registry or an archive into EROFS.

mod accounts;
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
pub use error::{Error, ErrorKind, Result};
pub use limits::Limits;
