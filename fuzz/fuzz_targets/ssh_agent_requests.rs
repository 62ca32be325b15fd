//! A guest's requests into the filter in front of the user's ssh agent.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| vmtool_ssh_filter::fuzzing::agent_requests(input));
