//! Frames into the JSON-RPC server and client.
#![no_main]

use vmtool_protocol::fuzzing::rpc_frames;

libfuzzer_sys::fuzz_target!(init: vmtool_fuzz::ignore_broken_pipes(), |input: &[u8]| rpc_frames(input));
