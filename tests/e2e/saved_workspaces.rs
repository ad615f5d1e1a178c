//! Workspaces inside snapshots.
