//! A FUSE server over host folders.
