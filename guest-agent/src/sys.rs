//! The calls that have no safe wrapper.
#![allow(unsafe_code, reason = "see above")]

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
use rustix::process::Pid;
use tokio::net::UnixStream;

/// Connects to a vsock port that the host has offered. Such a socket reads and writes like a Unix one.
pub fn connect_to_host(port: u32) -> io::Result<UnixStream> {
    const CONNECT_TIMEOUT_OPTION: i32 = 6;
    let socket = socket_with(AddressFamily::VSOCK, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    // The default of two seconds is too short for a busy host.
    let timeout = libc::timeval { tv_sec: 120, tv_usec: 0 };
    // SAFETY: the pointer and length describe `timeout`, which outlives the call.
    check(unsafe {
        libc::setsockopt(
            socket.as_raw_fd(),
            libc::AF_VSOCK,
            CONNECT_TIMEOUT_OPTION,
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
    vmtool_protocol::socket::into_tokio(socket.into())
}

fn with_signal_blocked<T>(signal: i32, work: impl FnOnce() -> T) -> T {
    let set: u64 = 1 << (signal - 1);
    // SAFETY: the kernel reads the 8 bytes of `set`, and is given nowhere to write the old mask.
    let change =
        |how: i32| unsafe { libc::syscall(libc::SYS_rt_sigprocmask, how, &raw const set, 0usize, size_of::<u64>()) };
    change(libc::SIG_BLOCK);
    let result = work();
    change(libc::SIG_UNBLOCK);
    result
}

/// `flags` are set besides.
pub fn raise_interface(name: &str, flags: i32) -> io::Result<()> {
    let ifru_flags = i16::try_from(libc::IFF_UP | flags).map_err(io::Error::other)?;
    configure_interface(name, libc::SIOCSIFFLAGS, libc::__c_anonymous_ifr_ifru { ifru_flags })
}

/// With the netmask of the address's class.
pub fn set_address(name: &str, address: Ipv4Addr) -> io::Result<()> {
    configure_interface(name, libc::SIOCSIFADDR, libc::__c_anonymous_ifr_ifru { ifru_addr: socket_address(address) })
}

fn configure_interface(name: &str, request: libc::Ioctl, ifr_ifru: libc::__c_anonymous_ifr_ifru) -> io::Result<()> {
    let socket = socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    let ifr_name = std::array::from_fn(|index| name.as_bytes().get(index).map_or(0, |byte| byte.cast_signed()));
    let setting = libc::ifreq { ifr_name, ifr_ifru };
    // SAFETY: both of our requests only read the name and one field of `setting`, which outlives the call.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), request, &raw const setting) })
}

pub fn add_default_route(gateway: Ipv4Addr) -> io::Result<()> {
    let socket = socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    // SAFETY: it holds only numbers and a pointer, for which zero stands for none.
    let mut route: libc::rtentry = unsafe { std::mem::zeroed() };
    [route.rt_dst, route.rt_genmask, route.rt_gateway] =
        [Ipv4Addr::UNSPECIFIED, Ipv4Addr::UNSPECIFIED, gateway].map(socket_address);
    route.rt_flags = libc::RTF_UP | libc::RTF_GATEWAY;
    // SAFETY: this request only reads `route`, which outlives the call.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCADDRT, &raw const route) })
}

fn socket_address(address: Ipv4Addr) -> libc::sockaddr {
    let mut sa_data = [0; 14];
    // After the port.
    sa_data[2..6].copy_from_slice(&address.octets().map(u8::cast_signed));
    libc::sockaddr { sa_family: AddressFamily::INET.as_raw(), sa_data }
}

/// Runs `work` with the calling thread's file accesses marked with `group`.
pub fn as_group<T>(group: u32, work: impl FnOnce() -> T) -> T {
    // SAFETY: the call takes no pointer.
    let set = |group: u32| unsafe { libc::setfsgid(group) };
    let before = set(group);
    let result = work();
    set(before.cast_unsigned());
    result
}

/// Must be called while the agent has one thread.
pub fn set_home(home: &str) {
    // SAFETY: no other thread exists to read the environment.
    unsafe { std::env::set_var("HOME", home) };
}

/// `prepare` must make only system calls: no allocation and no lock.
pub fn before_exec(command: &mut Command, prepare: impl FnMut() -> io::Result<()> + Send + Sync + 'static) {
    // SAFETY: our one caller keeps to the rule above.
    unsafe { command.pre_exec(prepare) };
}

/// Returns the child's id in the parent, and `None` in the child. Only for a process that has one thread.
pub fn fork() -> io::Result<Option<Pid>> {
    // SAFETY: our one caller is itself a forked child, so no other thread can hold a lock.
    let pid = unsafe { libc::fork() };
    check(pid).map(|()| Pid::from_raw(pid))
}

/// Puts this process's group in the foreground of `terminal`, which would else stop it for trying.
pub fn take_foreground(terminal: BorrowedFd<'_>) -> io::Result<()> {
    Ok(with_signal_blocked(libc::SIGTTOU, || rustix::termios::tcsetpgrp(terminal, rustix::process::getpgrp()))?)
}

/// Runs `work` as the whole life of a forked child, with no descriptor, and exits with its code.
pub fn live_apart(work: impl FnOnce() -> i32) -> ! {
    // SAFETY: we never return to any code that owns a descriptor.
    unsafe { libc::syscall(libc::SYS_close_range, 0, u32::MAX, 0) };
    // The agent's handler would write to one of them.
    let code = with_signal_blocked(libc::SIGCHLD, work);
    // SAFETY: the call takes no pointer.
    unsafe { libc::_exit(code) }
}

/// Writes out a file system and its journal, and holds all later writes up for ever.
pub fn freeze(folder: BorrowedFd<'_>) -> io::Result<()> {
    const FIFREEZE: libc::Ioctl = 0xc004_5877;
    // SAFETY: the request ignores its argument.
    check(unsafe { libc::ioctl(folder.as_raw_fd(), FIFREEZE, 0) })
}

/// Discards the free blocks in a range of bytes of a file system.
pub fn trim(folder: BorrowedFd<'_>, start: u64, length: u64) -> io::Result<()> {
    const FITRIM: libc::Ioctl = 0xc018_5879;
    let shortest_run = 0;
    let mut range = [start, length, shortest_run];
    // SAFETY: the request reads and writes a `struct fstrim_range`, which is these three numbers.
    check(unsafe { libc::ioctl(folder.as_raw_fd(), FITRIM, range.as_mut_ptr()) })
}

fn length_of<T>(value: &T) -> libc::socklen_t {
    size_of_val(value).try_into().unwrap_or(0)
}

fn check(result: i32) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
