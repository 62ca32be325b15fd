//! `--remote`, `vmtool upload` and `vmtool download`.

mod hostile;
mod sessions;
mod transfers;
