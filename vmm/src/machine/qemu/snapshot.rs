//! Makes and restores snapshots on the qemu machine.
//!
//! We copy the guest's memory ourselves, and QEMU migrates only the state of the processors and the board.
//!
//! QEMU refuses to migrate, in either direction, while it has a vhost-user device, and cannot hot-plug a virtio-mmio one.
//! So every device is there from QEMU's start, and is *unrealized* for the duration of the migration, which takes it out of
//! the migrated state. The saved guest has a placeholder in each slot, since QEMU's ACPI tables omit the empty ones.

use std::fs::File;
use std::io::{self, PipeWriter, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use serde_json::{Value, json};
use vmtool_confine::{AllowedFile, fd_passing};
use vmtool_trace::{OrTrace, Stopwatch};

use super::arguments;
use super::qmp::{Qmp, command};
use crate::arch::{HUGE_PAGE_SIZE, HostTraits, TscMeasurement};
use crate::control::{KernelFiles, MachineSpec};
use crate::machine::console::{self, RESUME_INPUT};
use crate::machine::interface::DEVICE_SLOTS;
use crate::ram::{self, RamMapping};
use crate::snapshot::{self, Snapshot};

/// How long QEMU may be silent while it saves a guest.
const MONITOR_TIMEOUT: Duration = Duration::from_secs(120);

/// QEMU's migration stream.
type MigrationStream = Vec<u8>;

/// See [`crate::make_snapshot`].
pub fn make_snapshot(
    program: &Path,
    spec: &MachineSpec,
    files: &KernelFiles,
    ready_line: &str,
    output: &File,
) -> io::Result<()> {
    let host = host_traits(&TscMeasurement::start());
    let ram = ram::create_file(spec.memory_size())?;
    let (monitor, qemus_monitor) = UnixStream::pair()?;
    let (console, qemus_console) = UnixStream::pair()?;
    let qemus_console = OwnedFd::from(qemus_console);
    monitor.set_read_timeout(Some(MONITOR_TIMEOUT))?;
    let mut qemu = arguments::qemu_command(program, spec, &ram);
    qemu.stdout(qemus_console.try_clone()?).stderr(qemus_console);
    arguments::add_kernel(&mut qemu, files, host.tsc_khz);
    arguments::add_monitor(&mut qemu, &qemus_monitor);
    let placeholders: Vec<_> = (0..DEVICE_SLOTS).map(|slot| format!("placeholder{slot}")).collect();
    for id in &placeholders {
        qemu.args(["-device", &format!("virtio-rng-device,id={id}")]);
    }
    let inherited = [ram.as_fd(), files.kernel.as_fd(), files.initrd.as_fd(), qemus_monitor.as_fd()];
    let allowed = [AllowedFile { target: &files.kernel, is_writable: false }];
    let mut child = vmtool_confine::spawn_qemu(qemu, &inherited, &allowed)?;
    drop(qemus_monitor);

    let stream = console::wait_until_ready(&console, ready_line).and_then(|()| migrate_out(monitor, &placeholders));
    child.kill().and_then(|()| child.wait()).ok_or_trace("end QEMU");
    snapshot::write(output, &ram, host, stream?)
}

/// Pauses the guest, and returns its state.
fn migrate_out(monitor: UnixStream, device_ids: &[String]) -> io::Result<MigrationStream> {
    let mut qmp = Qmp::new(monitor);
    qmp.send(prepare_migration().into_iter().chain([command("stop", json!({}))]))?;
    qmp.wait_for_event("STOP")?;
    let (mut reader, qemus_end) = UnixStream::pair()?;
    let pass_descriptor = format!("{}\n", command("getfd", json!({ "fdname": "state" })));
    fd_passing::send(qmp.socket(), pass_descriptor.as_bytes(), &[qemus_end.as_fd()])?;
    drop(qemus_end);
    reader.set_read_timeout(Some(MONITOR_TIMEOUT))?;
    qmp.send(set_realized(device_ids, false).chain([command("migrate", json!({ "uri": "fd:state" }))]))?;
    // A command that fails would leave the stream open for ever, so this first makes sure that the migration has begun.
    qmp.wait_for_event("MIGRATION")?;
    let mut stream = Vec::new();
    reader.read_to_end(&mut stream)?;
    qmp.wait_for_migration()?;
    Ok(stream)
}

/// Lists the commands with which both sides of a migration begin.
fn prepare_migration() -> [Value; 2] {
    let capabilities = ["x-ignore-shared", "events"].map(|name| json!({ "capability": name, "state": true }));
    [
        command("qmp_capabilities", json!({})),
        command("migrate-set-capabilities", json!({ "capabilities": capabilities })),
    ]
}

fn set_realized(device_ids: &[String], is_realized: bool) -> impl Iterator<Item = Value> {
    device_ids.iter().map(move |id| {
        let path = format!("/machine/peripheral/{id}");
        command("qom-set", json!({ "path": path, "property": "realized", "value": is_realized }))
    })
}

/// The emulated processor's features depend only on QEMU's binary, but the guest reads the host's time-stamp counter.
fn host_traits(tsc: &TscMeasurement) -> HostTraits {
    HostTraits { features: Vec::new(), tsc_khz: tsc.finish() }
}

/// The restore of one snapshot.
pub struct Restore {
    snapshot: Snapshot<MigrationStream>,
    ram: RamMapping,
    tsc: TscMeasurement,
    monitor: UnixStream,
    stream: UnixStream,
    console_input: PipeWriter,
    /// QEMU's ends of `monitor` and `stream`.
    qemus_ends: [UnixStream; 2],
}

impl Restore {
    /// Allocates the memory that the snapshot fills, and adds the options with which `qemu` waits for its state.
    pub fn prepare(file: File, ram: RamMapping, tsc: TscMeasurement, qemu: &mut Command) -> io::Result<Self> {
        let snapshot = Snapshot::open(file).map_err(io::Error::other)?;
        let mut allocated = 0;
        for extent in snapshot.extents() {
            let start = allocated.max(extent.start / HUGE_PAGE_SIZE * HUGE_PAGE_SIZE);
            allocated = extent.end.next_multiple_of(HUGE_PAGE_SIZE);
            ram.prefault(start..allocated);
        }
        let (monitor, qemus_monitor) = UnixStream::pair()?;
        let (stream, qemus_stream) = UnixStream::pair()?;
        let (qemus_input, console_input) = io::pipe()?;
        arguments::add_monitor(qemu, &qemus_monitor);
        qemu.args(["-S", "-incoming", "defer"]).stdin(Stdio::from(qemus_input));
        Ok(Self { snapshot, ram, tsc, monitor, stream, console_input, qemus_ends: [qemus_monitor, qemus_stream] })
    }

    /// The descriptors that QEMU must inherit.
    pub fn qemus_descriptors(&self) -> [BorrowedFd<'_>; 2] {
        self.qemus_ends.each_ref().map(AsFd::as_fd)
    }

    /// Loads the guest into the QEMU that has been started, and lets it run. `device_ids` name the vhost-user devices.
    pub fn run(self, device_ids: &[String]) -> io::Result<()> {
        let mut stopwatch = Stopwatch::start("restore");
        let Self { snapshot, mut ram, tsc, monitor, mut stream, mut console_input, qemus_ends } = self;
        let receive = command("migrate-incoming", json!({ "uri": format!("fd:{}", qemus_ends[1].as_raw_fd()) }));
        drop(qemus_ends);
        let mut qmp = Qmp::new(monitor);
        qmp.send(prepare_migration().into_iter().chain(set_realized(device_ids, false)).chain([receive]))?;
        snapshot.load_memory(ram.bytes_mut()).map_err(io::Error::other)?;
        stopwatch.lap("load the memory");

        let state = snapshot.state_for(&host_traits(&tsc)).map_err(io::Error::other)?;
        qmp.wait_for_event("MIGRATION")?;
        stopwatch.lap("wait for QEMU");
        stream.write_all(state)?;
        drop(stream);
        qmp.wait_for_migration()?;
        stopwatch.lap("migrate");

        qmp.send(set_realized(device_ids, true).chain([command("cont", json!({}))]))?;
        qmp.wait_for_event("RESUME")?;
        stopwatch.lap("attach the devices");
        console_input.write_all(RESUME_INPUT)
    }
}
