//! `run --in` and `--out`.
