//! Container images: from a registry or an archive into EROFS.
