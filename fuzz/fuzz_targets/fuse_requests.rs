//! Requests into the file server, with and without its guard.
#![no_main]

#[allow(dead_code, reason = "the file server's tests use the rest")]
#[path = "../../share-fs/tests/hostile/mod.rs"]
mod hostile;

libfuzzer_sys::fuzz_target!(|input: &[u8]| hostile::fuse_requests(input));
