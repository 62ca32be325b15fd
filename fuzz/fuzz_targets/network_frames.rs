//! Frames from the guest into the TCP/IP stack and the name server.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| vmtool_egress::fuzzing::network_frames(input));
