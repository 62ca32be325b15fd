//! Messages into the qemu machine's vhost-user back end.
#![no_main]

libfuzzer_sys::fuzz_target!(init: vmtool_fuzz::ignore_broken_pipes(), |input: &[u8]| vmtool_vmm::vhost_user_messages(input));
