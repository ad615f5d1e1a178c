//! `--mount`.
