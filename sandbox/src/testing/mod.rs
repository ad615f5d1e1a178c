//! What the benchmark, the tests and the fuzzers need of the library's insides. None of this is a stable interface.

pub mod bench;
pub mod mock;

/// The first release had these modules under other names.
pub(crate) mod released_names {
    pub mod rig {
        pub use crate::testing::bench::{BenchStore as Rig, TIMEOUT as PATIENCE, *};
    }

    pub mod stand_in {
        pub use crate::testing::mock::{MockAgent as StandIn, egress};
    }
}
