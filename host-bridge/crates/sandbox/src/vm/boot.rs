//! From settings to a guest that answers.

use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use vmtool_base::prompts::Notify;
use vmtool_base::task::blocking;
use vmtool_confine::passing;
use vmtool_egress::control::{GUEST_MAC, MTU};
use vmtool_protocol::guest::{AgentClient, Environment};
use vmtool_protocol::setup::{
    CONTROL_PORT, IMAGE_DISK, KEPT_DISK, MOUNTS_TAG, ROOT_TAG, SCRATCH_DISK, Setup, replay_group,
};
use vmtool_protocol::socket::into_tokio;
use vmtool_protocol::{client, frame};
use vmtool_settings::Settings;
use vmtool_share_fs::ReplayGroups;
use vmtool_store::disk;
use vmtool_store::image::{Image, ImageError, Progress};
use vmtool_store::journal::Store;
use vmtool_store::kept::{self, KeptError, Root};
use vmtool_store::kernel::{Kernel, KernelError};
use vmtool_trace::{OrTrace, Stopwatch};
use vmtool_vmm::control::{DiskMode, DiskSpec, FileSystem, Files, JournalSpec, Link, MachineKind, Spec};

use super::coherence::Coherence;
use super::process::VmmProcess;
use super::stop::{Running, StopHandle};
use super::{Vm, initrd, machine, new_call};
use crate::network::{Egress, Network};
use crate::plan::Plan;

/// Far more than even emulation on a busy host needs.
const BOOT_DEADLINE: Duration = Duration::from_secs(180);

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
    Kept(#[from] KeptError),
    #[error(
        "{} is shared with the VM, but is gone or now leads through a symlink; put it back, or start a new session", .0.display()
    )]
    ShareGone(PathBuf),
    #[error("cannot start the VM")]
    Start(#[from] io::Error),
    #[error("the VM stopped while booting {0}")]
    Stopped(String),
    #[error("the VM did not boot within {} seconds and was stopped {}", BOOT_DEADLINE.as_secs(), .0)]
    Hung(String),
}

impl Vm {
    /// Starts the egress process and the VMM, and returns when the guest's agent answers.
    pub async fn boot(settings: Arc<Settings>, network: Arc<Network>, notify: Notify) -> Result<Self, BootError> {
        let mut stopwatch = Stopwatch::start("boot");
        let (offers, vmms_offers) = passing::offer_channel()?;
        let (egress, frames) = Egress::start(network.clone()).await?;
        stopwatch.lap("start the egress process");
        let authority = egress.authority.clone();
        let disk_name = settings.keep().cloned();
        let prepared = blocking(move || {
            let add_trust = |plan: &Plan, image: Option<&Image>, setup: &mut Setup| {
                network.trust.install(authority.as_ref(), &settings, plan, image, setup)
            };
            prepare(&settings, [vmms_offers, frames], add_trust, &*notify)
        });
        let Prepared { spec, files, plan, image_env, is_kept } = prepared.await?;
        stopwatch.lap("prepare the shares, disks and kernel");
        let kept_disk = disk_name.filter(|_| is_kept);
        let cure = kept_disk
            .as_ref()
            .map(|name| format!("\nIf what the kept disk holds is to blame, 'vmtool disk reset {name}' empties it."));

        let agent = Arc::new(client::connect(into_tokio(passing::offer_stream(&offers, CONTROL_PORT)?)?));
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
        let shell = match tokio::time::timeout(BOOT_DEADLINE, greet).await {
            Ok(Some(shell)) => vmtool_base::text::excerpt(&shell),
            Ok(None) => return Err(BootError::Stopped(process.end().await + cure.as_deref().unwrap_or_default())),
            Err(_) => return Err(BootError::Hung(process.end().await + cure.as_deref().unwrap_or_default())),
        };
        stopwatch.lap("boot the guest");
        let machine = machine::name(&spec.machine);
        tracing::info!(machine, cpus = spec.cpus, memory_mib = spec.memory_mib, "a VM has booted");

        let running = Arc::new(Running { agent: agent.clone(), process, egress, dirty_marker: Arc::default() });
        let stop_handle = StopHandle::new(running.clone());
        let is_busy = watch::Sender::new(true);
        Ok(Self {
            machine,
            coherence: Coherence::start(control, agent.clone(), is_busy.subscribe(), stop_handle.clone()),
            is_busy,
            visible_in_place: plan.visible_in_place(),
            places: plan.places(),
            tracked: plan.tracked.map(|tracked| Arc::new(tracked.into())),
            copied: Default::default(),
            shell,
            image_env,
            kept_disk,
            agent,
            offers,
            running,
            stop_handle,
        })
    }
}

struct Prepared {
    spec: Spec,
    files: Files,
    plan: Plan,
    image_env: Option<Environment>,
    is_kept: bool,
}

fn prepare(
    settings: &Settings,
    [stream_offers, frames]: [OwnedFd; 2],
    add_trust: impl FnOnce(&Plan, Option<&Image>, &mut Setup),
    notify: &dyn Fn(&str),
) -> Result<Prepared, BootError> {
    let mut stopwatch = Stopwatch::start("prepare");
    check_shares(settings)?;
    let machine = machine::choose(settings)?;
    let pull = |name| Image::obtain(name, settings, false, &Progress::in_lines(notify));
    let image = settings.image().map(pull).transpose()?;
    stopwatch.lap("choose the machine and the image");
    // Verifying the kernel reads all of it, so that runs beside other work.
    let (verified, plan, scratch_disk) = std::thread::scope(|scope| {
        let verifying = std::thread::Builder::new().spawn_scoped(scope, || Kernel::cached(settings).ok());
        let (plan, scratch_disk) = (Plan::new(settings), disk::create_scratch(settings));
        (verifying.ok().and_then(|thread| thread.join().ok()?), plan, scratch_disk)
    });
    let kernel = verified.map_or_else(|| Kernel::obtain(settings, false, notify), Ok)?;
    stopwatch.lap("plan the shares, format the scratch disk and verify the kernel");
    let take = |name| kept::Store::of(settings.user()).take(name, Root::of(image.as_ref()), settings, notify);
    let kept_disk = settings.keep().map(take).transpose()?.flatten();
    let is_kept = kept_disk.is_some();
    plan.notices.iter().for_each(|notice| notify(notice));
    let mut setup = plan.guest_setup(settings, &kernel, is_kept);
    add_trust(&plan, image.as_ref(), &mut setup);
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
    let files = Files {
        kernel: kernel.open(matches!(machine, MachineKind::Qemu(_)))?,
        initrd: initrd::build(&kernel, &setup)?,
        disks,
        stream_offers,
        frames,
    };
    stopwatch.lap("take the kept disk and build the RAM disk");
    let spec = Spec {
        cpus: settings.cpus().unwrap_or_else(|| machine::default_cpus(&machine)),
        memory_mib: u32::try_from(settings.memory().bytes() >> 20).map_err(io::Error::other)?,
        disks: disk_specs,
        root: FileSystem { tag: ROOT_TAG.to_owned(), shares: vec![plan.root()] },
        mounts: FileSystem { tag: MOUNTS_TAG.to_owned(), shares: plan.shares.clone() },
        strict: settings.strict_sync(),
        rules: plan.guard_rules(settings),
        replay_groups: ReplayGroups {
            create: replay_group::CREATE,
            remove_file: replay_group::REMOVE_FILE,
            remove_folder: replay_group::REMOVE_FOLDER,
            drop_pages: replay_group::DROP_PAGES,
        },
        link: Link { mac: GUEST_MAC, mtu: MTU },
        journal: prepare_journal(settings, &plan, notify),
        machine,
    };
    Ok(Prepared { spec, files, plan, image_env, is_kept })
}

/// These paths were canonical when the session began. A symlink that has appeared since could be an earlier guest's.
fn check_shares(settings: &Settings) -> Result<(), BootError> {
    match settings.shared_paths().find(|path| !path.canonicalize().is_ok_and(|real| real == *path)) {
        Some(gone) => Err(BootError::ShareGone(gone.to_owned())),
        None => Ok(()),
    }
}

/// A state folder that cannot be used at all does not keep the user from working, but they are told.
fn prepare_journal(settings: &Settings, plan: &Plan, notify: &dyn Fn(&str)) -> Option<JournalSpec> {
    let mut roots = plan.shares.iter().filter(|share| share.writable).map(|share| share.path.clone()).peekable();
    roots.peek().filter(|_| settings.undo().is_enabled())?;
    let (store, limits) = (Store::of(settings.user(), settings.workspace()), settings.undo().limits());
    if let Err(error) = store.prepare(roots, limits) {
        notify(&format!("this session's calls cannot be undone: {}", vmtool_base::text::describe(&error)));
        return None;
    }
    Some(JournalSpec { folder: store.steps(), budget: limits.max_bytes })
}
