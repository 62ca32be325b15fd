//! Greetings, rules, requests and replies into the proxy's own parsers.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| vmtool_egress::fuzzing::proxied_bytes(input));
