//! The system calls that confined processes may make with any arguments.

use libc::*;

/// The system calls needed to use descriptors that are already open.
#[rustfmt::skip]
pub const DESCRIPTOR_SYSTEM_CALLS: &[i64] = &[
    // I/O on open descriptors, and waiting
    SYS_read, SYS_write, SYS_readv, SYS_writev, SYS_close, SYS_fcntl, SYS_recvmsg, SYS_recvfrom, SYS_sendmsg, SYS_sendto,
    SYS_shutdown, SYS_epoll_ctl, SYS_epoll_wait, SYS_epoll_pwait, SYS_epoll_pwait2, SYS_poll, SYS_ppoll, SYS_futex,
    SYS_clock_nanosleep, SYS_sched_yield,
    // The allocator, the C library and the Rust runtime
    SYS_mmap, SYS_munmap, SYS_mremap, SYS_mprotect, SYS_madvise, SYS_brk, SYS_rt_sigaction, SYS_rt_sigprocmask,
    SYS_rt_sigreturn, SYS_sigaltstack, SYS_set_robust_list, SYS_rseq, SYS_sched_getaffinity, SYS_restart_syscall,
    SYS_getpid, SYS_gettid, SYS_geteuid, SYS_getrandom, SYS_clock_gettime, SYS_exit, SYS_exit_group,
];

/// The system calls that the VMM needs in addition to [`DESCRIPTOR_SYSTEM_CALLS`].
#[rustfmt::skip]
pub const VMM_SYSTEM_CALLS: &[i64] = &[
    // The content and attributes of open files
    SYS_pread64, SYS_pwrite64, SYS_preadv, SYS_pwritev, SYS_preadv2, SYS_pwritev2, SYS_lseek, SYS_copy_file_range,
    SYS_fallocate, SYS_ftruncate, SYS_fsync, SYS_fdatasync, SYS_syncfs, SYS_flock, SYS_flistxattr, SYS_fgetxattr,
    SYS_fsetxattr, SYS_fremovexattr,
    // Paths and metadata, within what Landlock allows
    SYS_openat, SYS_openat2, SYS_statx, SYS_fstat, SYS_newfstatat, SYS_fstatfs, SYS_getdents64, SYS_readlinkat,
    SYS_mkdirat, SYS_mknodat, SYS_symlinkat, SYS_linkat, SYS_unlinkat, SYS_renameat, SYS_renameat2, SYS_fchmodat,
    SYS_fchownat, SYS_utimensat, SYS_inotify_add_watch, SYS_inotify_rm_watch,
    // Starting a device, its timer, and waiting for QEMU to exit
    SYS_eventfd2, SYS_timerfd_settime, SYS_wait4,
];

/// The system calls that a vCPU's thread may make.
#[rustfmt::skip]
pub const VCPU_SYSTEM_CALLS: &[i64] = &[
    // The console and its interrupt, traces, and messages to other threads
    SYS_write, SYS_futex, SYS_sched_yield, SYS_clock_gettime,
    // The allocator, signals, and the end of the thread
    SYS_munmap, SYS_mremap, SYS_madvise, SYS_brk, SYS_rt_sigprocmask, SYS_rt_sigreturn, SYS_sigaltstack,
    SYS_restart_syscall, SYS_getpid, SYS_gettid, SYS_close, SYS_exit, SYS_exit_group,
];

/// The ioctls that a vCPU's thread may make: `KVM_RUN`, and `KVM_GET_REGS` to say where a guest has crashed.
pub const VCPU_IOCTLS: [u64; 2] = [0xae80, 0x8090_ae81];
