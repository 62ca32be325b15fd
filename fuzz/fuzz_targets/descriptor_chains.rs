//! Descriptor chains into the block, rng and fs devices.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| vmtool_vmm::descriptor_chains(input));
