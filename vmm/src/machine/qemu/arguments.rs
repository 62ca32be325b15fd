//! Builds QEMU's command line. Every file and socket on it is a descriptor that QEMU inherits.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Command, Stdio};

use crate::arch;
use crate::control::{DiskMode, DiskSpec, KernelFiles, MachineSpec, NetSpec};
use crate::machine::interface::MachineParts;

/// Builds the command that starts QEMU, without a guest or any virtio device. `ram` is the guest's memory.
pub fn qemu_command(program: &Path, spec: &MachineSpec, ram: &File) -> Command {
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
    command
}

/// Makes QEMU boot a kernel, on a host whose time-stamp counter runs at `tsc_khz`.
pub fn add_kernel(command: &mut Command, files: &KernelFiles, tsc_khz: u32) {
    command.args(["-kernel", &path_of(&files.kernel), "-initrd", &path_of(&files.initrd)]);
    command.args(["-append", &arch::qemu_kernel_command_line(tsc_khz)]);
}

/// Makes QEMU serve QMP on `socket`.
pub fn add_monitor(command: &mut Command, socket: &UnixStream) {
    command.args(["-chardev", &format!("socket,id=qmp,fd={}", socket.as_raw_fd()), "-mon", "chardev=qmp,mode=control"]);
}

/// Adds the devices that QEMU provides itself.
pub fn add_built_in_devices(command: &mut Command, parts: &MachineParts) {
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

    let NetSpec { mac, mtu } = parts.net;
    let mac = mac.map(|byte| format!("{byte:02x}")).join(":");
    command.args(["-netdev", &format!("socket,id=link,fd={}", parts.frames.as_raw_fd())]);
    command.args(["-device", &format!("virtio-net-device,netdev=link,mac={mac},host_mtu={mtu}")]);
}

/// Adds a vhost-user device whose back end is at the other end of `socket`, and returns its id. `device` is QEMU's name
/// for it, with options.
pub fn add_vhost_user_device(command: &mut Command, device: &str, socket: &UnixStream) -> String {
    let descriptor = socket.as_raw_fd();
    let id = format!("vhost{descriptor}");
    command.args(["-chardev", &format!("socket,id=socket{descriptor},fd={descriptor}")]);
    command.args(["-device", &format!("{device},id={id},chardev=socket{descriptor}")]);
    id
}

/// Returns a path by which QEMU can open `file`, which it must inherit.
fn path_of(file: &File) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}
