//! Image builds.

mod dockerfile;
mod patterns;
mod plan;
