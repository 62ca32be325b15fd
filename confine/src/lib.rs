//! Limits what the VMM, QEMU and the egress process could still do if the guest took them over.
#![allow(unsafe_code, reason = "closing inherited descriptors, and code that runs between fork and exec")]

mod arch;
pub mod passing;

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use landlock::{
    ABI, Access, AccessFs, AccessNet, CompatLevel, Compatible, PathBeneath, Ruleset, RulesetAttr, RulesetCreated,
    RulesetCreatedAttr, path_beneath_rules,
};
use rustix::io::FdFlags;
use rustix::process::Signal;
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
};

const LANDLOCK: ABI = ABI::V5;
/// The type of KVM's ioctls, which is the second byte of their numbers.
const KVMIO: u64 = 0xae;

/// A file or folder that a confined process may open.
pub struct Grant<T> {
    /// Its path, or the open file.
    pub target: T,
    /// Whether the process may change it too.
    pub is_writable: bool,
}

/// Whether this host's kernel can limit a process to certain folders.
pub fn landlock_is_available() -> bool {
    let demand = Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
    // Before this version Landlock forbids every rename between folders.
    demand.handle_access(AccessFs::from_all(ABI::V2)).and_then(Ruleset::create).is_ok()
}

/// Closes every descriptor above standard error. Must run before this process opens anything or starts a thread.
pub fn close_inherited_descriptors() -> io::Result<()> {
    const FIRST: i32 = 3;
    // SAFETY: nothing in the process owns a descriptor above standard error yet.
    if unsafe { libc::syscall(libc::SYS_close_range, FIRST, u32::MAX, 0) } == 0 {
        return Ok(());
    }
    // Some containers' seccomp profiles refuse that call.
    let entries = std::fs::read_dir("/proc/self/fd").and_then(Iterator::collect::<io::Result<Vec<_>>>);
    let entries = entries.map_err(|error| {
        io::Error::other(format!("cannot close inherited descriptors: {error}; allow close_range, or mount /proc"))
    })?;
    // This also closes the listing's own descriptor, which the entries keep open.
    let open: Vec<i32> = entries.into_iter().filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    for descriptor in open.into_iter().filter(|descriptor| *descriptor >= FIRST) {
        // SAFETY: as above. Closing the listing's number again fails harmlessly, as nothing has reused it.
        unsafe { libc::close(descriptor) };
    }
    Ok(())
}

/// Limits this process to `grants` and to the calls that serving a VM takes. Threads inherit it, so it must come
/// before the first one starts. `emulator` is the id of the one process that it may kill.
pub fn confine_vmm(grants: &[Grant<&Path>], emulator: Option<u32>) -> io::Result<()> {
    if landlock_is_available() {
        let mut rules = ruleset()?;
        let read = AccessFs::ReadFile | AccessFs::ReadDir;
        let write = AccessFs::from_all(LANDLOCK) & !(AccessFs::Execute | AccessFs::MakeChar | AccessFs::MakeBlock);
        for Grant { target, is_writable } in grants {
            let access = if *is_writable { write } else { read };
            rules = rules.add_rules(path_beneath_rules([target], access)).map_err(io::Error::other)?;
        }
        rules.restrict_self().map_err(io::Error::other)?;
    }

    let mut allowed = with_any_arguments(arch::VMM_SYSTEM_CALLS);
    let is_kvm_ioctl = argument(1, SeccompCmpOp::MaskedEq(0xff00), KVMIO << 8)?;
    allowed.insert(libc::SYS_ioctl, vec![is_kvm_ioctl, argument(1, SeccompCmpOp::Eq, libc::FIONBIO)?]);
    let thread = libc::CLONE_THREAD.unsigned_abs().into();
    allowed.insert(libc::SYS_clone, vec![argument(0, SeccompCmpOp::MaskedEq(thread), thread)?]);
    allowed.insert(libc::SYS_prctl, vec![argument(0, SeccompCmpOp::Eq, libc::PR_SET_NAME.unsigned_abs().into())?]);
    if let Some(emulator) = emulator {
        allowed.insert(libc::SYS_kill, vec![argument(0, SeccompCmpOp::Eq, emulator.into())?]);
    }
    allow_only(allowed)
}

/// Leaves this process, which must have one thread, only the descriptors that it has or is passed: it can open no
/// file or socket, and start no thread or program.
pub fn confine_to_descriptors() -> io::Result<()> {
    if landlock_is_available() {
        ruleset()?.restrict_self().map_err(io::Error::other)?;
    }
    allow_only(with_any_arguments(&[]))
}

/// `calls`, and those that every confined process needs.
fn with_any_arguments(calls: &[i64]) -> BTreeMap<i64, Vec<SeccompRule>> {
    calls.iter().chain(arch::DESCRIPTOR_SYSTEM_CALLS).map(|call| (*call, Vec::new())).collect()
}

fn allow_only(mut allowed: BTreeMap<i64, Vec<SeccompRule>>) -> io::Result<()> {
    allowed.insert(libc::SYS_tgkill, vec![argument(0, SeccompCmpOp::Eq, std::process::id().into())?]);
    // ENOSYS makes the C library fall back to older calls, as from clone3 to clone.
    let refuse = SeccompAction::Errno(libc::ENOSYS.unsigned_abs());
    seccompiler::apply_filter(&filter(allowed, refuse, SeccompAction::Allow)?).map_err(io::Error::other)
}

/// Starts QEMU so that it dies with us, has no network, and can open only its own installation, the kernel and
/// the disks. This process must have one thread.
pub fn spawn_emulator(
    mut command: Command,
    inherited: &[BorrowedFd<'_>],
    kernel: &File,
    disks: &[Grant<&File>],
) -> io::Result<Child> {
    let program = Path::new(command.get_program()).canonicalize()?;
    let prefix = program.ancestors().nth(2).unwrap_or(Path::new("/usr"));
    let system =
        ["/usr", "/lib", "/lib64", "/nix/store", "/etc/ld.so.cache", "/dev/urandom", "/sys/devices/system/cpu"];
    let readable =
        system.map(PathBuf::from).into_iter().chain(["lib", "lib64", "share/qemu"].map(|part| prefix.join(part)));
    let mut rules = None;
    if landlock_is_available() {
        let disk_rules = disks.iter().map(|Grant { target, is_writable }| {
            let access =
                if *is_writable { AccessFs::ReadFile | AccessFs::WriteFile } else { AccessFs::ReadFile.into() };
            Ok(PathBeneath::new(*target, access))
        });
        let built = ruleset()?
            .add_rules(path_beneath_rules(readable.chain([program.clone()]), AccessFs::from_read(LANDLOCK)))
            .and_then(|rules| rules.add_rule(PathBeneath::new(kernel, AccessFs::ReadFile)))
            .and_then(|rules| rules.add_rules(disk_rules));
        rules = Some(built.map_err(io::Error::other)?);
    }
    let denied = [
        libc::SYS_socket,
        libc::SYS_connect,
        libc::SYS_ptrace,
        libc::SYS_process_vm_readv,
        libc::SYS_process_vm_writev,
        libc::SYS_kill,
        // A ring can open sockets and connect them without any system call that a filter would see.
        libc::SYS_io_uring_setup,
        libc::SYS_io_uring_enter,
        libc::SYS_io_uring_register,
    ];
    let refuse = SeccompAction::Errno(libc::EPERM.unsigned_abs());
    let filter = filter(denied.map(|call| (call, Vec::new())).into(), SeccompAction::Allow, refuse)?;

    for file in inherited {
        rustix::io::fcntl_setfd(file, FdFlags::empty())?;
    }
    let parent = rustix::process::getpid();
    let prepare = move || {
        rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
        if rustix::process::getppid() != Some(parent) {
            return Err(io::ErrorKind::Interrupted.into());
        }
        rules.take().map(RulesetCreated::restrict_self).transpose().map_err(io::Error::other)?;
        seccompiler::apply_filter(&filter).map_err(io::Error::other)
    };
    // SAFETY: the process has one thread, so no lock is held in the child and it may allocate.
    unsafe { command.pre_exec(prepare) };
    command.spawn()
}

fn ruleset() -> io::Result<RulesetCreated> {
    let files = Ruleset::default().handle_access(AccessFs::from_all(LANDLOCK));
    files
        .and_then(|rules| rules.handle_access(AccessNet::from_all(LANDLOCK)))
        .and_then(Ruleset::create)
        .map_err(io::Error::other)
}

fn argument(index: u8, comparison: SeccompCmpOp, value: u64) -> io::Result<SeccompRule> {
    let condition = SeccompCondition::new(index, SeccompCmpArgLen::Dword, comparison, value);
    condition.and_then(|condition| SeccompRule::new(vec![condition])).map_err(io::Error::other)
}

fn filter(
    calls: BTreeMap<i64, Vec<SeccompRule>>,
    others: SeccompAction,
    listed: SeccompAction,
) -> io::Result<BpfProgram> {
    let architecture = std::env::consts::ARCH.try_into().map_err(io::Error::other)?;
    SeccompFilter::new(calls, others, listed, architecture).and_then(BpfProgram::try_from).map_err(io::Error::other)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_process_confined_to_its_descriptors_opens_nothing() {
        let attempts = || {
            confine_to_descriptors().unwrap();
            let socket = std::net::UdpSocket::bind("127.0.0.1:0");
            [File::open("/etc/passwd").is_ok(), socket.is_ok(), Command::new("/bin/true").status().is_ok()]
        };
        assert_eq!(std::thread::spawn(attempts).join().unwrap(), [false; 3]);
    }

    #[test]
    fn a_confined_vmm_reaches_only_its_shares() {
        let folder = tempfile::tempdir().unwrap();
        let [writable, read_only, outside] = ["writable", "read-only", "outside"].map(|name| folder.path().join(name));
        for place in [&writable, &read_only, &outside] {
            fs::create_dir(place).and_then(|()| fs::write(place.join("f"), "")).unwrap();
        }
        let has_landlock = landlock_is_available();
        // Both walls hold for the calling thread alone.
        let attempts = move || {
            let grants = [(&writable, true), (&read_only, false)];
            confine_vmm(&grants.map(|(path, is_writable)| Grant { target: path.as_path(), is_writable }), None)
                .unwrap();
            let rights = |place: &Path| (fs::read(place.join("f")).is_ok(), fs::write(place.join("f"), "x").is_ok());
            let calls =
                [std::os::unix::net::UnixDatagram::unbound().is_ok(), Command::new("/bin/true").status().is_ok()];
            ([rights(&writable), rights(&read_only), rights(&outside)], calls)
        };
        let (rights, calls) = std::thread::spawn(attempts).join().unwrap();
        assert_eq!(calls, [false, false]);
        // What `status` says of Landlock must be so, either way.
        assert_eq!(rights, [(true, true), (true, !has_landlock), (!has_landlock, !has_landlock)]);
    }
}
