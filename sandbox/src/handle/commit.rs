//! Making an image of a sandbox.
