//! How a sandbox is saved.

/// What [`Sandbox::save_with`](crate::Sandbox::save_with) does beyond a plain save.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct SaveOptions {
    /// Take the name from any snapshot that has it, atomically.
    pub replace: bool,
    /// Make the sandbox's variables, user and working folder those of the snapshot.
    pub keep_defaults: bool,
    /// Keep no memory and no processes. A start from the snapshot is then a boot.
    #[doc(hidden)]
    pub disk_only: bool,
}
