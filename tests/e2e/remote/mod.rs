//! `--remote`, `vmtool upload` and `vmtool download`.

mod hostile;
mod interactive;
mod sessions;
mod transfers;
