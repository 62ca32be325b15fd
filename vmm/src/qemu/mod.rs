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

use crate::control::{DiskSpec, Link, Spec, Writes};
use crate::process::{Ending, Parts};
use crate::virtio::{Device, Lifecycle};
use crate::{confine, kvm};
use ram::{HUGE_PAGE, Ram};

/// QEMU, started and waiting for our devices to answer.
pub struct Qemu {
    pub child: Child,
    devices: Vec<(Box<dyn Device>, UnixStream)>,
    ram: Option<Ram>,
}

impl Qemu {
    /// Must be called while this process has one thread, and by the thread that outlives the others.
    pub fn start(program: &Path, spec: &Spec, parts: Parts) -> io::Result<Self> {
        let path_of = |file: &File| format!("/proc/self/fd/{}", file.as_raw_fd());
        let ram = Ram::create(spec.memory_mib, parts.kernel.metadata()?.len())?;
        let mut command = Command::new(program);
        command.env_clear().stdin(Stdio::null());
        command.args(["-accel", "tcg", "-cpu", EMULATED_CPU, "-smp", &spec.cpus.to_string()]);
        command.args(["-M", "microvm,acpi=on,memory-backend=ram", "-m", &format!("{}M", spec.memory_mib)]);
        let memory = format!("size={}M,align={HUGE_PAGE},mem-path={}", spec.memory_mib, path_of(&ram.file));
        command.args(["-object", &format!("memory-backend-file,id=ram,share=on,{memory}")]);
        command.args(["-nodefaults", "-no-user-config", "-no-reboot", "-display", "none", "-serial", "stdio"]);
        command.args(["-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny"]);
        command.args(["-global", "virtio-mmio.force-legacy=false"]);
        command.args(["-kernel", &path_of(&parts.kernel), "-initrd", &path_of(&parts.initrd)]);
        command.args(["-append", &kvm::emulated_command_line()]);
        for (DiskSpec { serial, writes }, file) in &parts.disks {
            let mode = match writes {
                Writes::Refused => "readonly=on",
                Writes::Fleeting => "cache=unsafe,werror=report",
                Writes::Durable => "cache=writeback,discard=unmap,werror=report",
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
        let child = confine::spawn_emulator(command, &inherited, &parts.kernel, &parts.disks)?;
        Ok(Self { child, devices, ram: Some(ram) })
    }

    /// Serves each device on its own thread. QEMU closes their sockets only by exiting.
    pub fn serve(&mut self, ending: &Ending) -> io::Result<()> {
        if let Some(ram) = self.ram.take() {
            // If this fails, the boot is only slower.
            std::thread::Builder::new().name("ram".to_owned()).spawn(move || ram.prepare_for_boot())?;
        }
        for (device, socket) in self.devices.drain(..) {
            let device = Lifecycle::new(device, ending.clone());
            ending.spawn("vhost-user", move || vhost_user::serve(device, socket).map_err(io::Error::other))?;
        }
        Ok(())
    }
}

/// Everything that the emulator has, as the user's compilers may expect it, but for what only makes it slower:
/// five-level paging, string instructions that it runs a byte at a time, and guards on memory.
const EMULATED_CPU: &str = "max,la57=off,erms=off,fsrm=off,smap=off,smep=off,mpx=off,pku=off";
