//! Builds QEMU's command line. Every file and socket on it is a descriptor that QEMU inherits.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Command, Stdio};

use crate::arch;
use crate::control::{DiskMode, DiskSpec, NetSpec, VmSpec};
use crate::machine::MachineParts;

/// Builds the command that starts QEMU, with everything but the vhost-user devices. `ram` is the guest's memory.
pub fn qemu_command(program: &Path, spec: &VmSpec, parts: &MachineParts, ram: &File) -> Command {
    let mut command = Command::new(program);
    command.env_clear().stdin(Stdio::null());
    command.args(["-accel", "tcg", "-cpu", arch::QEMU_CPU, "-smp", &spec.cpus.to_string()]);
    command.args(["-M", &format!("{},memory-backend=ram", arch::QEMU_MACHINE)]);
    command.args(["-m", &format!("{}M", spec.memory_mib)]);
    let memory = format!("size={}M,align={},mem-path={}", spec.memory_mib, arch::HUGE_PAGE_SIZE, path_of(ram));
    command.args(["-object", &format!("memory-backend-file,id=ram,share=on,{memory}")]);
    command.args(["-nodefaults", "-no-user-config", "-no-reboot", "-display", "none", "-serial", "stdio"]);
    command.args(["-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny"]);
    command.args(["-global", "virtio-mmio.force-legacy=false"]);
    command.args(["-kernel", &path_of(&parts.kernel), "-initrd", &path_of(&parts.initrd)]);
    command.args(["-append", &arch::qemu_kernel_command_line()]);

    for (DiskSpec { serial, mode }, file) in &parts.disks {
        let options = match mode {
            DiskMode::ReadOnly => "readonly=on",
            DiskMode::Scratch => "cache=unsafe,discard=unmap,werror=report",
            DiskMode::Persistent => "cache=writeback,discard=unmap,werror=report",
        };
        let path = path_of(file);
        command.args(["-drive", &format!("id={serial},file={path},format=raw,if=none,file.locking=off,{options}")]);
        command.args(["-device", &format!("virtio-blk-device,drive={serial},serial={serial}")]);
    }
    command.args(["-device", "virtio-rng-device", "-device", "virtio-balloon-device,free-page-reporting=on"]);

    let NetSpec { mac, mtu } = spec.net;
    let mac = mac.map(|byte| format!("{byte:02x}")).join(":");
    command.args(["-netdev", &format!("socket,id=link,fd={}", parts.frames.as_raw_fd())]);
    command.args(["-device", &format!("virtio-net-device,netdev=link,mac={mac},host_mtu={mtu}")]);
    command
}

/// Adds a vhost-user device whose back end is at the other end of `socket`. `device` is QEMU's name for
/// it, with options.
pub fn add_vhost_user_device(command: &mut Command, device: &str, socket: &UnixStream) {
    let descriptor = socket.as_raw_fd();
    command.args(["-chardev", &format!("socket,id=socket{descriptor},fd={descriptor}")]);
    command.args(["-device", &format!("{device},chardev=socket{descriptor}")]);
}

/// Returns a path by which QEMU can open `file`, which it must inherit.
fn path_of(file: &File) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}
