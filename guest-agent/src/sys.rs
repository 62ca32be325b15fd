//! Wraps the system calls for which neither `std` nor `rustix` has a safe function.
#![allow(unsafe_code, reason = "this module holds all of the crate's unsafe code")]

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
use rustix::process::Pid;
use tokio::net::UnixStream;

/// Connects to a vsock port that the host has offered.
///
/// The socket is returned as a `UnixStream`, because it is read and written in the same way.
pub fn connect_to_host(port: u32) -> io::Result<UnixStream> {
    vmtool_protocol::socket::into_tokio(connect_to_host_blocking(port)?)
}

/// Like [`connect_to_host`], for use outside the runtime.
pub fn connect_to_host_blocking(port: u32) -> io::Result<std::os::unix::net::UnixStream> {
    const SO_VM_SOCKETS_CONNECT_TIMEOUT: i32 = 6;
    let socket = socket_with(AddressFamily::VSOCK, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    // The default of two seconds is too short for a busy host.
    let timeout = libc::timeval { tv_sec: 120, tv_usec: 0 };
    // SAFETY: the pointer and length describe `timeout`, which outlives the call.
    check(unsafe {
        libc::setsockopt(
            socket.as_raw_fd(),
            libc::AF_VSOCK,
            SO_VM_SOCKETS_CONNECT_TIMEOUT,
            (&raw const timeout).cast(),
            length_of(&timeout),
        )
    })?;
    let address = libc::sockaddr_vm {
        svm_family: AddressFamily::VSOCK.as_raw(),
        svm_reserved1: 0,
        svm_port: port,
        svm_cid: libc::VMADDR_CID_HOST,
        svm_zero: [0; 4],
    };
    // A child's exit would interrupt the wait, and an interrupted connection cannot be resumed.
    with_signal_blocked(libc::SIGCHLD, || {
        // SAFETY: the pointer and length describe `address`, which outlives the call.
        check(unsafe { libc::connect(socket.as_raw_fd(), (&raw const address).cast(), length_of(&address)) })
    })?;
    Ok(socket.into())
}

/// Runs `work` with `signal` blocked in the calling thread, and unblocks it afterwards.
fn with_signal_blocked<T>(signal: i32, work: impl FnOnce() -> T) -> T {
    let set: u64 = 1 << (signal - 1);
    // SAFETY: the kernel reads the 8 bytes of `set`, and is given nowhere to write the old mask.
    let sigprocmask =
        |how: i32| unsafe { libc::syscall(libc::SYS_rt_sigprocmask, how, &raw const set, 0usize, size_of::<u64>()) };
    sigprocmask(libc::SIG_BLOCK);
    let result = work();
    sigprocmask(libc::SIG_UNBLOCK);
    result
}

/// Brings a network interface up, with `extra_flags` set in addition to `IFF_UP`.
pub fn bring_interface_up(name: &str, extra_flags: i32) -> io::Result<()> {
    let ifru_flags = i16::try_from(libc::IFF_UP | extra_flags).map_err(io::Error::other)?;
    configure_interface(name, libc::SIOCSIFFLAGS, libc::__c_anonymous_ifr_ifru { ifru_flags })
}

/// Sets an interface's IPv4 address. The kernel derives the netmask from the address's class.
pub fn set_address(name: &str, address: Ipv4Addr) -> io::Result<()> {
    configure_interface(name, libc::SIOCSIFADDR, libc::__c_anonymous_ifr_ifru { ifru_addr: socket_address(address) })
}

/// Makes an `ioctl` request that sets one field of an interface.
fn configure_interface(name: &str, request: libc::Ioctl, ifr_ifru: libc::__c_anonymous_ifr_ifru) -> io::Result<()> {
    let socket = socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    let ifr_name = std::array::from_fn(|index| name.as_bytes().get(index).map_or(0, |byte| byte.cast_signed()));
    let setting = libc::ifreq { ifr_name, ifr_ifru };
    // SAFETY: both requests that are passed here only read the name and one field of `setting`, which
    // outlives the call.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), request, &raw const setting) })
}

/// Adds the IPv4 default route through `gateway`.
pub fn add_default_route(gateway: Ipv4Addr) -> io::Result<()> {
    let socket = socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    // SAFETY: `rtentry` holds only integers and a pointer that may be null, so all zeros is a valid value.
    let mut route: libc::rtentry = unsafe { std::mem::zeroed() };
    route.rt_dst = socket_address(Ipv4Addr::UNSPECIFIED);
    route.rt_genmask = socket_address(Ipv4Addr::UNSPECIFIED);
    route.rt_gateway = socket_address(gateway);
    route.rt_flags = libc::RTF_UP | libc::RTF_GATEWAY;
    // SAFETY: this request only reads `route`, which outlives the call.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCADDRT, &raw const route) })
}

fn socket_address(address: Ipv4Addr) -> libc::sockaddr {
    let mut sa_data = [0; 14];
    // As in `sockaddr_in`, the address follows the two bytes of the port.
    sa_data[2..6].copy_from_slice(&address.octets().map(u8::cast_signed));
    libc::sockaddr { sa_family: AddressFamily::INET.as_raw(), sa_data }
}

/// Runs `work` with the calling thread's file-system group id set to `group`. Each FUSE request carries that id.
pub fn with_fsgid<T>(group: u32, work: impl FnOnce() -> T) -> T {
    // SAFETY: the call takes no pointer.
    let setfsgid = |group: u32| unsafe { libc::setfsgid(group) };
    let previous = setfsgid(group);
    let result = work();
    setfsgid(previous.cast_unsigned());
    result
}

/// Makes this thread's cgroup the root of a new cgroup namespace, which later threads and children inherit.
pub fn unshare_cgroup_namespace() -> io::Result<()> {
    // SAFETY: the call takes no pointer, and this flag leaves the table of descriptors alone.
    check(unsafe { libc::unshare(libc::CLONE_NEWCGROUP) })
}

/// Sets the variable `HOME`. This must be called while no other thread reads the environment.
pub fn set_home(home: &str) {
    // SAFETY: the only other thread is the one that waits to load the balloon driver, which reads no variable.
    unsafe { std::env::set_var("HOME", home) };
}

/// Runs `prepare` in the child between fork and exec. It may only make system calls, and must not allocate or lock.
pub fn pre_exec(command: &mut Command, prepare: impl FnMut() -> io::Result<()> + Send + Sync + 'static) {
    // SAFETY: the callers pass closures that neither allocate nor lock.
    unsafe { command.pre_exec(prepare) };
}

/// Forks, and returns the child's id in the parent and `None` in the child. The process must have only one thread.
pub fn fork() -> io::Result<Option<Pid>> {
    // SAFETY: the only caller is itself a forked child, so no other thread can hold a lock.
    let pid = unsafe { libc::fork() };
    check(pid)?;
    Ok(Pid::from_raw(pid))
}

/// Makes this process's group the foreground group of `terminal`.
///
/// `SIGTTOU` is blocked meanwhile, because it would stop a background group that tries this.
pub fn take_foreground(terminal: BorrowedFd<'_>) -> io::Result<()> {
    Ok(with_signal_blocked(libc::SIGTTOU, || rustix::termios::tcsetpgrp(terminal, rustix::process::getpgrp()))?)
}

/// Closes every descriptor, runs `work`, and exits with the code that it returns. This is for a forked child.
pub fn close_fds_run_and_exit(work: impl FnOnce() -> i32) -> ! {
    // SAFETY: this function never returns to any code that owns a descriptor.
    unsafe { libc::syscall(libc::SYS_close_range, 0, u32::MAX, 0) };
    // The `SIGCHLD` handler that was inherited from the agent would write to a closed descriptor.
    let code = with_signal_blocked(libc::SIGCHLD, work);
    // SAFETY: the call takes no pointer.
    unsafe { libc::_exit(code) }
}

/// Flushes the file system that holds `folder`, including its ext4 journal, and blocks all later writes to it.
pub fn freeze(folder: BorrowedFd<'_>) -> io::Result<()> {
    const FIFREEZE: libc::Ioctl = 0xc004_5877;
    // SAFETY: the request ignores its argument.
    check(unsafe { libc::ioctl(folder.as_raw_fd(), FIFREEZE, 0) })
}

/// Discards the free blocks in a byte range of the file system that holds `folder`.
pub fn trim(folder: BorrowedFd<'_>, start: u64, length: u64) -> io::Result<()> {
    const FITRIM: libc::Ioctl = 0xc018_5879;
    let min_extent_length = 0;
    let mut range = [start, length, min_extent_length];
    // SAFETY: the request reads and writes a `struct fstrim_range`, which is these three numbers.
    check(unsafe { libc::ioctl(folder.as_raw_fd(), FITRIM, range.as_mut_ptr()) })
}

/// Mixes `entropy` into the kernel's pool, and makes the random number generator start again from that pool.
pub fn reseed_random_numbers(device: BorrowedFd<'_>, entropy: [u8; 32]) -> io::Result<()> {
    const RNDADDENTROPY: libc::Ioctl = 0x4008_5203;
    const RNDRESEEDCRNG: libc::Ioctl = 0x5207;
    #[repr(C)]
    struct RandPoolInfo {
        entropy_bits: i32,
        size: i32,
        bytes: [u8; 32],
    }
    let info = RandPoolInfo { entropy_bits: 256, size: 32, bytes: entropy };
    // SAFETY: the request reads the two numbers, and as many bytes after them as `size` says.
    check(unsafe { libc::ioctl(device.as_raw_fd(), RNDADDENTROPY, &raw const info) })?;
    // SAFETY: the request ignores its argument.
    check(unsafe { libc::ioctl(device.as_raw_fd(), RNDRESEEDCRNG, 0) })
}

/// Takes one of the first processor's debug registers until the descriptor is closed, with a watchpoint that is never
/// enabled. A process can get a register only if one is free on every processor.
pub fn reserve_debug_register() -> io::Result<OwnedFd> {
    const PERF_TYPE_BREAKPOINT: u64 = 5;
    const PERF_ATTR_SIZE_VER1: u64 = 72;
    const DISABLED_AND_PINNED: u64 = 0b101;
    const HW_BREAKPOINT_W: u64 = 2;
    const PERF_FLAG_FD_CLOEXEC: u64 = 8;
    let (address, length) = (0, 1);
    // This is a `struct perf_event_attr`. Its first and its seventh word each hold two fields of 32 bits.
    let type_and_size = PERF_TYPE_BREAKPOINT | PERF_ATTR_SIZE_VER1 << 32;
    let mut attributes = [type_and_size, 0, 0, 0, 0, DISABLED_AND_PINNED, HW_BREAKPOINT_W << 32, address, length];
    let (any_process, processor, no_group) = (-1, 0, -1);
    // SAFETY: the kernel accesses only as many bytes of `attributes` as its size field says, which is all of them.
    let result = unsafe {
        libc::syscall(
            libc::SYS_perf_event_open,
            &raw mut attributes,
            any_process,
            processor,
            no_group,
            PERF_FLAG_FD_CLOEXEC,
        )
    };
    let descriptor = i32::try_from(result).map_err(io::Error::other)?;
    check(descriptor)?;
    // SAFETY: the descriptor is new, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(descriptor) })
}

fn length_of<T>(value: &T) -> libc::socklen_t {
    size_of_val(value).try_into().unwrap_or(0)
}

/// Turns a negative return value into the error in `errno`.
fn check(result: i32) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
