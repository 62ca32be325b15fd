//! What the fuzz targets share.

/// Makes a write to a closed socket an error, as it is in vmtool. Rust's `main` sees to that, and libFuzzer's does not.
pub fn ignore_broken_pipes() {
    // SAFETY: ignoring a signal installs no handler.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) };
}
