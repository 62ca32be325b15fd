//! The qemu machine: QEMU's `microvm` emulates the processor and brings its own block, net, rng and balloon devices, and reaches
//! our file-system and vsock devices over vhost-user.

mod ram;
mod vhost_user;

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use vmtool_confine::Grant;

use super::{Machine, Parts};
use crate::arch;
use crate::control::{DiskMode, DiskSpec, Link, Spec};
use crate::supervisor::Supervisor;
use crate::virtio::{Device, Lifecycle};
use ram::{HUGE_PAGE, Ram};

/// QEMU, started and waiting for our devices to answer.
pub struct QemuMachine {
    child: Child,
    devices: Vec<(Box<dyn Device>, UnixStream)>,
    ram: Option<Ram>,
}

impl QemuMachine {
    /// Must be called while this process has one thread, and by the thread that outlives the others.
    pub fn start(program: &Path, spec: &Spec, parts: Parts) -> io::Result<Self> {
        let path_of = |file: &File| format!("/proc/self/fd/{}", file.as_raw_fd());
        let ram = Ram::create(spec.memory_mib, parts.kernel.metadata()?.len())?;
        let mut command = Command::new(program);
        command.env_clear().stdin(Stdio::null());
        command.args(["-accel", "tcg", "-cpu", arch::QEMU_CPU, "-smp", &spec.cpus.to_string()]);
        command.args([
            "-M",
            &format!("{},memory-backend=ram", arch::QEMU_MACHINE),
            "-m",
            &format!("{}M", spec.memory_mib),
        ]);
        let memory = format!("size={}M,align={HUGE_PAGE},mem-path={}", spec.memory_mib, path_of(&ram.file));
        command.args(["-object", &format!("memory-backend-file,id=ram,share=on,{memory}")]);
        command.args(["-nodefaults", "-no-user-config", "-no-reboot", "-display", "none", "-serial", "stdio"]);
        command.args(["-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny"]);
        command.args(["-global", "virtio-mmio.force-legacy=false"]);
        command.args(["-kernel", &path_of(&parts.kernel), "-initrd", &path_of(&parts.initrd)]);
        command.args(["-append", &arch::emulated_command_line()]);
        for (DiskSpec { serial, mode }, file) in &parts.disks {
            let mode = match mode {
                DiskMode::ReadOnly => "readonly=on",
                DiskMode::Scratch => "cache=unsafe,werror=report",
                DiskMode::Persistent => "cache=writeback,discard=unmap,werror=report",
            };
            let file = path_of(file);
            command.args(["-drive", &format!("id={serial},file={file},format=raw,if=none,file.locking=off,{mode}")]);
            command.args(["-device", &format!("virtio-blk-device,drive={serial},serial={serial}")]);
        }
        command.args(["-device", "virtio-rng-device", "-device", "virtio-balloon-device,free-page-reporting=on"]);
        let (Link { mac, mtu }, frames) = (spec.link, parts.frames.as_raw_fd());
        let mac = mac.map(|byte| format!("{byte:02x}")).join(":");
        command.args(["-netdev", &format!("socket,id=link,fd={frames}")]);
        command.args(["-device", &format!("virtio-net-device,netdev=link,mac={mac},host_mtu={mtu}")]);

        let file_systems = parts.file_systems.into_iter().map(|fs| {
            (format!("vhost-user-fs-device,queue-size=1024,tag={}", fs.tag), Box::new(fs) as Box<dyn Device>)
        });
        let (mut devices, mut far_ends) = (Vec::new(), Vec::new());
        for (options, device) in
            file_systems.chain([("vhost-user-vsock-device".to_owned(), Box::new(parts.vsock) as _)])
        {
            let (ours, theirs) = UnixStream::pair()?;
            let socket = theirs.as_raw_fd();
            command.args(["-chardev", &format!("socket,id=socket{socket},fd={socket}")]);
            command.args(["-device", &format!("{options},chardev=socket{socket}")]);
            devices.push((device, ours));
            far_ends.push(theirs);
        }

        let files = [ram.file.as_fd(), parts.kernel.as_fd(), parts.initrd.as_fd(), parts.frames.as_fd()];
        let disks = parts.disks.iter().map(|(_, file)| file.as_fd());
        let inherited: Vec<_> = files.into_iter().chain(disks).chain(far_ends.iter().map(AsFd::as_fd)).collect();
        let grants =
            parts.disks.iter().map(|(disk, target)| Grant { target, is_writable: disk.mode != DiskMode::ReadOnly });
        let child = vmtool_confine::spawn_emulator(command, &inherited, &parts.kernel, &grants.collect::<Vec<_>>())?;
        Ok(Self { child, devices, ram: Some(ram) })
    }
}

impl Machine for QemuMachine {
    fn helper_process(&self) -> Option<u32> {
        Some(self.child.id())
    }

    fn stop(&mut self) -> io::Result<()> {
        self.child.kill().and_then(|()| self.child.wait()).map(drop)
    }

    /// Serves each device on its own thread. QEMU closes their sockets only by exiting.
    fn run(&mut self, supervisor: &Supervisor) -> io::Result<()> {
        if let Some(ram) = self.ram.take() {
            // If this fails, the boot is only slower.
            std::thread::Builder::new().name("ram".to_owned()).spawn(move || ram.prepare_for_boot())?;
        }
        for (device, socket) in self.devices.drain(..) {
            let device = Lifecycle::new(device, supervisor.clone());
            supervisor.spawn("vhost-user", move || vhost_user::serve(device, socket).map_err(io::Error::other))?;
        }
        Ok(())
    }
}
