//! The levels to which a guest's CPU can be held.

use std::fmt::{self, Display};
use std::str::FromStr;

use minicbor::{Decode, Encode};

/// A level of the x86-64 psABI. A guest that is held to one moves between unlike hosts of one vendor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Encode, Decode)]
#[cbor(index_only)]
#[non_exhaustive]
pub enum CpuBaseline {
    /// `x86-64-v2`, which ends at SSE4.2.
    #[n(2)]
    V2,
    /// `x86-64-v3`, which ends at AVX2.
    #[n(3)]
    V3,
}

impl Display for CpuBaseline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::V2 => "x86-64-v2",
            Self::V3 => "x86-64-v3",
        })
    }
}

impl FromStr for CpuBaseline {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        [Self::V2, Self::V3].into_iter().find(|level| level.to_string() == text).ok_or("write x86-64-v2 or x86-64-v3")
    }
}
