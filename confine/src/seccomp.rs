//! Builds the seccomp filters: allowlists for vmtool's own processes, and a denylist for QEMU.

use std::collections::BTreeMap;
use std::io;

use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
};

use crate::arch;

/// The type of KVM's ioctls, which is the second byte of their numbers.
const KVMIO: u64 = 0xae;

/// The system calls that QEMU may not make. They would give it a network, or a hold on other processes.
const QEMU_DENIED_SYSTEM_CALLS: &[i64] = &[
    libc::SYS_socket,
    libc::SYS_connect,
    libc::SYS_ptrace,
    libc::SYS_process_vm_readv,
    libc::SYS_process_vm_writev,
    libc::SYS_kill,
    // An io_uring can open sockets and connect them without any system call that a filter would see.
    libc::SYS_io_uring_setup,
    libc::SYS_io_uring_enter,
    libc::SYS_io_uring_register,
];

/// Rules by system call number. A call matches if any of its rules does, or if it has none.
type SystemCallRules = BTreeMap<i64, Vec<SeccompRule>>;

/// Builds the filter of a process that only uses descriptors which are already open.
pub fn descriptors_only_filter() -> io::Result<BpfProgram> {
    compile_allowlist(base_allowlist()?)
}

/// Builds the VMM's filter. `qemu_pid` is the one process that it may kill.
pub fn vmm_filter(qemu_pid: Option<u32>) -> io::Result<BpfProgram> {
    let mut allowed = base_allowlist()?;
    allowed.extend(with_any_arguments(arch::VMM_SYSTEM_CALLS));

    let is_kvm_ioctl = argument_rule(1, SeccompCmpOp::MaskedEq(0xff00), KVMIO << 8)?;
    let sets_nonblocking = argument_rule(1, SeccompCmpOp::Eq, libc::FIONBIO)?;
    allowed.insert(libc::SYS_ioctl, vec![is_kvm_ioctl, sets_nonblocking]);

    // It may start and name threads and give them stricter filters, but not start processes.
    let clone_thread = libc::CLONE_THREAD.unsigned_abs().into();
    allowed.insert(libc::SYS_clone, vec![argument_rule(0, SeccompCmpOp::MaskedEq(clone_thread), clone_thread)?]);
    let options = [libc::PR_SET_NAME, libc::PR_SET_NO_NEW_PRIVS].map(|option| option.unsigned_abs().into());
    allowed.insert(libc::SYS_prctl, argument_is_one_of(0, &options)?);
    allowed.insert(libc::SYS_seccomp, argument_is_one_of(1, &[0])?);

    if let Some(pid) = qemu_pid {
        allowed.insert(libc::SYS_kill, vec![argument_rule(0, SeccompCmpOp::Eq, pid.into())?]);
    }
    compile_allowlist(allowed)
}

/// Builds the filter of a vCPU's thread, which applies on top of the VMM's.
pub fn vcpu_filter() -> io::Result<BpfProgram> {
    let mut allowed = with_any_arguments(arch::VCPU_SYSTEM_CALLS);
    allowed.insert(libc::SYS_ioctl, argument_is_one_of(1, &arch::VCPU_IOCTLS)?);
    allowed.insert(libc::SYS_tgkill, argument_is_one_of(0, &[std::process::id().into()])?);
    for call in [libc::SYS_mmap, libc::SYS_mprotect] {
        let is_not_executable = argument_rule(2, SeccompCmpOp::MaskedEq(libc::PROT_EXEC.unsigned_abs().into()), 0)?;
        allowed.insert(call, vec![is_not_executable]);
    }
    compile_allowlist(allowed)
}

/// Builds QEMU's filter, which adds to the one that QEMU installs itself.
pub fn qemu_filter() -> io::Result<BpfProgram> {
    let refuse = SeccompAction::Errno(libc::EPERM.unsigned_abs());
    compile(with_any_arguments(QEMU_DENIED_SYSTEM_CALLS), SeccompAction::Allow, refuse)
}

/// Lists the system calls that both the VMM and the egress process need.
fn base_allowlist() -> io::Result<SystemCallRules> {
    let mut allowed = with_any_arguments(arch::DESCRIPTOR_SYSTEM_CALLS);
    // A process may signal its own threads, as `abort` does.
    allowed.insert(libc::SYS_tgkill, vec![argument_rule(0, SeccompCmpOp::Eq, std::process::id().into())?]);
    Ok(allowed)
}

fn with_any_arguments(calls: &[i64]) -> SystemCallRules {
    calls.iter().map(|call| (*call, Vec::new())).collect()
}

fn argument_is_one_of(index: u8, values: &[u64]) -> io::Result<Vec<SeccompRule>> {
    values.iter().map(|value| argument_rule(index, SeccompCmpOp::Eq, *value)).collect()
}

/// Builds a rule that compares the low 32 bits of the argument at `index` with `value`.
fn argument_rule(index: u8, comparison: SeccompCmpOp, value: u64) -> io::Result<SeccompRule> {
    let condition = SeccompCondition::new(index, SeccompCmpArgLen::Dword, comparison, value);
    condition.and_then(|condition| SeccompRule::new(vec![condition])).map_err(io::Error::other)
}

fn compile_allowlist(allowed: SystemCallRules) -> io::Result<BpfProgram> {
    // ENOSYS makes the C library fall back to older calls, as from clone3 to clone.
    let refuse = SeccompAction::Errno(libc::ENOSYS.unsigned_abs());
    compile(allowed, refuse, SeccompAction::Allow)
}

fn compile(rules: SystemCallRules, on_mismatch: SeccompAction, on_match: SeccompAction) -> io::Result<BpfProgram> {
    let architecture = std::env::consts::ARCH.try_into().map_err(io::Error::other)?;
    let filter = SeccompFilter::new(rules, on_mismatch, on_match, architecture);
    filter.and_then(BpfProgram::try_from).map_err(io::Error::other)
}
