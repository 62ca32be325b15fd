//! Writes to the registers of the kvm machine's virtio-mmio transport.
#![no_main]

libfuzzer_sys::fuzz_target!(init: vmtool_fuzz::ignore_broken_pipes(), |input: &[u8]| vmtool_vmm::mmio_writes(input));
