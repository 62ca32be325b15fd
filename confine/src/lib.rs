//! Confines the VMM, QEMU and the egress process, to limit what each could do if the guest took it over.
//!
//! Landlock limits the files that a process can open, and seccomp limits its system calls. A confined process gets
//! everything else that it needs as open descriptors; see [`fd_passing`].

mod arch;
pub mod fd_passing;
mod inherited;
mod landlock_rules;
mod qemu;
mod seccomp;
pub mod stream_offers;

use std::io;
use std::path::Path;

pub use inherited::close_inherited_descriptors;
pub use landlock_rules::{AllowedFile, landlock_is_available};
pub use qemu::spawn_qemu;

/// Whether this process can install a seccomp filter, which the kernel or a container's own filter may prevent.
pub fn seccomp_is_available() -> bool {
    // A filter stays for good, so it is tried on a thread that then ends.
    let try_filter = || seccomp::qemu_filter().is_ok_and(|filter| seccompiler::apply_filter(&filter).is_ok());
    std::thread::spawn(try_filter).join().unwrap_or(false)
}

/// Limits this process to the `allowed` paths and to the system calls that a VMM needs.
///
/// Only the calling thread and the threads that it starts later are confined, so call this before starting any.
/// `qemu_pid` is the one process that the VMM may still kill.
pub fn confine_vmm(allowed: &[AllowedFile<&Path>], qemu_pid: Option<u32>) -> io::Result<()> {
    if landlock_is_available() {
        landlock_rules::vmm_ruleset(allowed)?.restrict_self().map_err(io::Error::other)?;
    }
    seccompiler::apply_filter(&seccomp::vmm_filter(qemu_pid)?).map_err(io::Error::other)
}

/// Limits the calling thread to running a vCPU. It can no longer open or read a file, or start a thread.
pub fn confine_vcpu_thread() -> io::Result<()> {
    seccompiler::apply_filter(&seccomp::vcpu_filter()?).map_err(io::Error::other)
}

/// Limits this process to the descriptors that it has or is passed. It must have only one thread.
///
/// Afterwards it cannot open a file or a socket, or start a thread or a program.
pub fn confine_to_descriptors() -> io::Result<()> {
    if landlock_is_available() {
        landlock_rules::empty_ruleset()?.restrict_self().map_err(io::Error::other)?;
    }
    seccompiler::apply_filter(&seccomp::descriptors_only_filter()?).map_err(io::Error::other)
}

#[cfg(test)]
mod tests {
    use std::fs::{self, File};
    use std::net::UdpSocket;
    use std::os::unix::net::UnixDatagram;
    use std::process::Command;

    use super::*;

    /// Landlock and seccomp apply to the calling thread alone, so this leaves the other tests unconfined.
    fn on_new_thread<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
        std::thread::spawn(work).join().unwrap()
    }

    #[test]
    fn a_process_confined_to_its_descriptors_opens_nothing() {
        on_new_thread(|| {
            confine_to_descriptors().unwrap();
            assert!(File::open("/etc/passwd").is_err());
            assert!(UdpSocket::bind("127.0.0.1:0").is_err());
            assert!(Command::new("/bin/true").status().is_err());
        });
    }

    #[test]
    fn a_confined_vmm_opens_no_socket_and_starts_no_program() {
        on_new_thread(|| {
            confine_vmm(&[], None).unwrap();
            assert!(UnixDatagram::unbound().is_err());
            assert!(Command::new("/bin/true").status().is_err());
        });
    }

    #[test]
    fn a_vcpu_thread_cannot_do_what_the_rest_of_the_vmm_can() {
        let folder = tempfile::tempdir().unwrap();
        let share = folder.path().to_owned();
        fs::write(share.join("f"), "content").unwrap();
        let abilities = on_new_thread(move || {
            confine_vmm(&[AllowedFile { target: share.as_path(), is_writable: true }], None).unwrap();
            let open = File::open(share.join("f")).unwrap();
            let abilities = || {
                let can_read = std::os::unix::fs::FileExt::read_at(&open, &mut [0], 0).is_ok();
                [File::open(share.join("f")).is_ok(), can_read, std::thread::Builder::new().spawn(|| {}).is_ok()]
            };
            let before = abilities();
            confine_vcpu_thread().unwrap();
            [before, abilities()]
        });
        assert_eq!(abilities, [[true; 3], [false; 3]]);
    }

    #[test]
    fn a_confined_vmm_reaches_only_its_shares() {
        let parent = tempfile::tempdir().unwrap();
        let [writable, read_only, outside] = ["writable", "read-only", "outside"].map(|name| parent.path().join(name));
        for folder in [&writable, &read_only, &outside] {
            fs::create_dir(folder).unwrap();
            fs::write(folder.join("f"), "").unwrap();
        }
        // `vmtool status` reports this value, so the test checks that it is right whichever it is.
        let has_landlock = landlock_is_available();
        let access = on_new_thread(move || {
            let allowed = [
                AllowedFile { target: writable.as_path(), is_writable: true },
                AllowedFile { target: read_only.as_path(), is_writable: false },
            ];
            confine_vmm(&allowed, None).unwrap();
            let can_read_and_write = |file: &Path| (fs::read(file).is_ok(), fs::write(file, "x").is_ok());
            [&writable, &read_only, &outside].map(|folder| can_read_and_write(&folder.join("f")))
        });
        assert_eq!(access, [(true, true), (true, !has_landlock), (!has_landlock, !has_landlock)]);
    }
}
