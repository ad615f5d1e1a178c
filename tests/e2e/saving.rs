//! What `snapshot save` keeps and replaces.
