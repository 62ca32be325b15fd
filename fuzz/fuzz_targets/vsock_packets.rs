//! Packets into the vsock device.
#![no_main]

libfuzzer_sys::fuzz_target!(init: vmtool_fuzz::ignore_broken_pipes(), |input: &[u8]| vmtool_vmm::vsock_packets(input));
