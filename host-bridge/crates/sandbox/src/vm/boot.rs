//! Boots a VM: it prepares the shares, the disks and the kernel, starts the helper processes, and waits for the agent.

use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use vmtool_base::prompts::Notify;
use vmtool_base::task::blocking;
use vmtool_confine::stream_offers;
use vmtool_egress::control::{GUEST_MAC, MTU};
use vmtool_protocol::guest::{AgentClient, Environment};
use vmtool_protocol::setup::{
    CONTROL_PORT, IMAGE_DISK, KEPT_DISK, MOUNTS_TAG, ROOT_TAG, SCRATCH_DISK, Setup, replay_group,
};
use vmtool_protocol::socket::into_tokio;
use vmtool_protocol::{client, frame};
use vmtool_settings::Settings;
use vmtool_share_fs::ReplayGroups;
use vmtool_store::fork::{self, Fork, ForkError};
use vmtool_store::image::{Image, ImageError, Progress};
use vmtool_store::kept::{self, BaseRoot, KeptDiskError};
use vmtool_store::kernel::{Kernel, KernelError};
use vmtool_store::{CachePolicy, disk};
use vmtool_trace::{OrTrace, Stopwatch};
use vmtool_vmm::control::{DiskMode, DiskSpec, FileSystemSpec, JournalSpec, MachineKind, NetSpec, VmFiles, VmSpec};

use super::process::VmmProcess;
use super::stop::{StopHandle, VmParts};
use super::vmm_control::VmmControl;
use super::{Vm, initrd, machine, new_call};
use crate::network::{EgressProcess, Network};
use crate::plan::SharePlan;

/// How long a boot may take. It is far more than even emulation on a busy host needs.
const BOOT_TIMEOUT: Duration = Duration::from_secs(180);

/// Why no VM could be started.
#[derive(Debug, thiserror::Error)]
pub enum BootError {
    #[error(transparent)]
    Machine(#[from] machine::MachineError),
    #[error(transparent)]
    Kernel(#[from] KernelError),
    #[error(transparent)]
    Disk(#[from] disk::DiskError),
    #[error(transparent)]
    Image(#[from] ImageError),
    #[error(transparent)]
    Kept(#[from] KeptDiskError),
    #[error(transparent)]
    Fork(#[from] ForkError),
    #[error(
        "{} is shared with the VM, but is gone or now leads through a symlink; put it back, or start a new session", .0.display()
    )]
    ShareGone(PathBuf),
    #[error("cannot start the VM")]
    Start(#[from] io::Error),
    #[error("the VM stopped while booting {0}")]
    Stopped(String),
    #[error("the VM did not boot within {} seconds and was stopped {}", BOOT_TIMEOUT.as_secs(), .0)]
    Hung(String),
}

impl Vm {
    /// Starts the egress process and the VMM, and returns when the guest's agent answers.
    pub async fn boot(settings: Arc<Settings>, network: Arc<Network>, notify: Notify) -> Result<Self, BootError> {
        let mut stopwatch = Stopwatch::start("boot");
        let (stream_offers, vmms_stream_offers) = stream_offers::offer_channel()?;
        let (egress, frames) = EgressProcess::start(network.clone()).await?;
        stopwatch.lap("start the egress process");
        let authority = egress.authority.clone();
        let disk_name = settings.keep().cloned();
        let mut placeholders = Environment::new();
        network.secrets.insert_placeholders(&mut placeholders);
        let prepared = blocking(move || {
            let add_network_files = |plan: &SharePlan, image: Option<&Image>, setup: &mut Setup| {
                plan.install_user_settings(&settings, network.secrets.credentials(), setup);
                network.trust.install(authority.as_ref(), &settings, plan, image, setup)
            };
            prepare(&settings, [vmms_stream_offers, frames], add_network_files, &*notify)
        });
        let Prepared { mut spec, files, plan, fork, image_env, is_kept } = prepared.await?;
        spec.guard_rules.placeholders = placeholders;
        stopwatch.lap("prepare the shares, disks and kernel");
        let kept_disk = disk_name.filter(|_| is_kept);
        let reset_hint = kept_disk
            .as_ref()
            .map(|name| format!("\nIf the kept disk's content is the cause, 'vmtool disk reset {name}' empties it."));

        let agent = Arc::new(client::connect(into_tokio(stream_offers::offer_stream(&stream_offers, CONTROL_PORT)?)?));
        let (process, control) = VmmProcess::start()?;
        files.send(&control)?;
        drop(files);
        let mut control = into_tokio(control)?;
        stopwatch.lap("start the VMM");
        let greet = async {
            let spec = serde_json::to_string(&spec).ok_or_trace("serialise the VM's specification")?;
            frame::write(&mut control, spec).await.ok_or_trace("send the VM's specification")?;
            agent.hello(new_call()).await.ok_or_trace("greet the agent")
        };
        let shell = match tokio::time::timeout(BOOT_TIMEOUT, greet).await {
            Ok(Some(shell)) => vmtool_base::text::excerpt(&shell),
            Ok(None) => {
                return Err(BootError::Stopped(process.end().await + reset_hint.as_deref().unwrap_or_default()));
            }
            Err(_) => return Err(BootError::Hung(process.end().await + reset_hint.as_deref().unwrap_or_default())),
        };
        stopwatch.lap("boot the guest");
        let machine = machine::name(&spec.machine);
        tracing::info!(machine, cpus = spec.cpus, memory_mib = spec.memory_mib, "a VM has booted");

        let parts = Arc::new(VmParts { agent: agent.clone(), process, egress, dirty_marker: Arc::default() });
        let stop_handle = StopHandle::new(parts.clone());
        let is_busy = watch::Sender::new(true);
        Ok(Self {
            machine,
            control: VmmControl::start(control, agent.clone(), is_busy.subscribe(), stop_handle.clone()),
            is_busy,
            visible_in_place: plan.visible_in_place(),
            default_env: plan.installs.env.clone(),
            is_workspace_a_symlink: plan.is_workspace_a_symlink(),
            path_mappings: plan.path_mappings(),
            tracked: plan.tracked.map(|tracked| Arc::new(tracked.into())),
            copied: Default::default(),
            tool_streams: Default::default(),
            shell,
            image_env,
            kept_disk,
            fork,
            agent,
            stream_offers,
            parts,
            stop_handle,
        })
    }
}

/// All that the VMM needs to start, and what the bridge keeps of the preparation.
struct Prepared {
    spec: VmSpec,
    files: VmFiles,
    plan: SharePlan,
    fork: Option<Fork>,
    image_env: Option<Environment>,
    is_kept: bool,
}

/// Does the blocking part of a boot. `add_network_files` adds the certificates, and the settings files that may hold
/// placeholders, to the agent's instructions.
fn prepare(
    settings: &Settings,
    [stream_offers, frames]: [OwnedFd; 2],
    add_network_files: impl FnOnce(&SharePlan, Option<&Image>, &mut Setup),
    notify: &dyn Fn(&str),
) -> Result<Prepared, BootError> {
    let mut stopwatch = Stopwatch::start("prepare");
    check_shares(settings)?;
    let machine = machine::choose(settings, notify)?;
    let pull = |name| Image::obtain(name, settings, CachePolicy::Reuse, &Progress::in_lines(notify));
    let image = settings.image().map(pull).transpose()?;
    stopwatch.lap("choose the machine and the image");
    // Verifying the kernel reads all of it, so that runs beside other work.
    let (verified, mut plan, scratch_disk) = std::thread::scope(|scope| {
        let verifying = std::thread::Builder::new().spawn_scoped(scope, || Kernel::cached(settings).ok());
        let plan = SharePlan::new(settings);
        let scratch_disk = disk::create_scratch(settings);
        let thread = verifying.ok_or_trace("start the thread that verifies the kernel");
        (thread.and_then(|thread| thread.join().ok()?), plan, scratch_disk)
    });
    let kernel = match verified {
        Some(kernel) => kernel,
        None => Kernel::obtain(settings, CachePolicy::Reuse, notify)?,
    };
    stopwatch.lap("plan the shares, format the scratch disk and verify the kernel");
    let fork = plan.attach_overlays(settings)?;
    let take =
        |name| kept::KeptDiskStore::of(settings.user()).acquire(name, BaseRoot::of(image.as_ref()), settings, notify);
    let kept_disk = settings.keep().map(take).transpose()?.flatten();
    let is_kept = kept_disk.is_some();
    for notice in &plan.notices {
        notify(notice);
    }
    let mut setup = plan.guest_setup(settings, &kernel, is_kept);
    add_network_files(&plan, image.as_ref(), &mut setup);
    let (image_env, image_disk) = image.map(|image| (image.record.env, image.disk)).unzip();
    let disks = [
        (SCRATCH_DISK, DiskMode::Scratch, Some(scratch_disk?)),
        (KEPT_DISK, DiskMode::Persistent, kept_disk),
        (IMAGE_DISK, DiskMode::ReadOnly, image_disk),
    ];
    let (disk_specs, disks) = disks
        .into_iter()
        .filter_map(|(serial, mode, file)| Some((DiskSpec { serial: serial.to_owned(), mode }, file?)))
        .unzip();
    let files = VmFiles {
        kernel: kernel.open(matches!(machine, MachineKind::Qemu(_)))?,
        initrd: initrd::build(&kernel, &setup)?,
        disks,
        stream_offers,
        frames,
    };
    stopwatch.lap("take the kept disk and build the RAM disk");
    let size = machine::size(settings, &machine);
    let spec = VmSpec {
        cpus: size.cpus,
        memory_mib: u32::try_from(size.memory.bytes() >> 20).map_err(io::Error::other)?,
        disks: disk_specs,
        root: FileSystemSpec { tag: ROOT_TAG.to_owned(), shares: vec![plan.root()] },
        mounts: FileSystemSpec { tag: MOUNTS_TAG.to_owned(), shares: plan.shares.clone() },
        strict_sync: settings.strict_sync(),
        guard_rules: plan.guard_rules(settings),
        replay_groups: ReplayGroups {
            create: replay_group::CREATE,
            remove_file: replay_group::REMOVE_FILE,
            remove_folder: replay_group::REMOVE_FOLDER,
            drop_pages: replay_group::DROP_PAGES,
        },
        net: NetSpec { mac: GUEST_MAC, mtu: MTU },
        journal: prepare_journal(settings, &plan, notify),
        machine,
    };
    Ok(Prepared { spec, files, plan, fork, image_env, is_kept })
}

/// Checks that each shared path is still canonical, as it was when the session began. A symlink that has appeared since
/// could be an earlier guest's.
fn check_shares(settings: &Settings) -> Result<(), BootError> {
    match settings.shared_paths().find(|path| !path.canonicalize().is_ok_and(|real| real == *path)) {
        Some(gone) => Err(BootError::ShareGone(gone.to_owned())),
        None => Ok(()),
    }
}

/// Prepares the undo journal, unless undo is off or no share is writable. If the state folder cannot be used at all,
/// the user is told, and the VM runs without a journal.
fn prepare_journal(settings: &Settings, plan: &SharePlan, notify: &dyn Fn(&str)) -> Option<JournalSpec> {
    let mut roots = plan.shares.iter().filter(|share| share.writable).map(|share| share.path.clone()).peekable();
    if roots.peek().is_none() || !settings.undo().is_enabled() {
        return None;
    }
    let store = fork::journal_for(settings);
    let limits = settings.undo().limits();
    if let Err(error) = store.prepare(roots, limits) {
        notify(&format!("this session's calls cannot be undone: {}", vmtool_base::text::describe(&error)));
        return None;
    }
    Some(JournalSpec { folder: store.steps_folder(), budget: limits.max_bytes })
}
