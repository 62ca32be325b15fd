//! The blocking part of a boot, which prepares the guest, the shares and the disks.

use std::fs::File;
use std::io;
use std::os::unix::net::UnixStream;

use vmtool_egress::control::{GUEST_MAC, MTU};
use vmtool_protocol::guest::Environment;
use vmtool_protocol::setup::{IMAGE_DISK, KEPT_DISK, MOUNTS_TAG, ROOT_TAG, SCRATCH_DISK, Setup, Startup, replay_group};
use vmtool_settings::Settings;
use vmtool_share_fs::ReplayGroups;
use vmtool_store::fork::{self, Fork};
use vmtool_store::image::{Image, Progress};
use vmtool_store::kept::{self, BaseRoot};
use vmtool_store::kernel::Kernel;
use vmtool_store::{CachePolicy, disk};
use vmtool_trace::{OrTrace, Stopwatch};
use vmtool_vmm::control::{BootSource, DiskMode, DiskSpec, FileSystemSpec, JournalSpec, MachineSpec, NetSpec, VmSpec};

use super::boot_error::BootError;
use super::snapshot::SnapshotRecipe;
use super::{initrd, machine};
use crate::plan::SharePlan;

/// What a guest has been loaded from.
pub enum Origin {
    Snapshot(SnapshotRecipe),
    /// The kernel. There is a recipe if the next VM could start from a snapshot.
    Kernel(Option<SnapshotRecipe>),
}

/// All that the VMM and the agent still need, and what the bridge keeps of the preparation.
pub struct Prepared {
    pub origin: Origin,
    pub machine: MachineSpec,
    pub spec: VmSpec,
    pub disks: Vec<File>,
    pub setup: Setup,
    pub plan: SharePlan,
    pub fork: Option<Fork>,
    pub image_env: Option<Environment>,
}

/// Has the VMM at the other end of `control` load a guest, and meanwhile prepares the rest.
///
/// `add_network_files` adds the certificates, and the settings files that may hold placeholders, to the agent's
/// instructions.
pub fn prepare(
    settings: &Settings,
    control: &UnixStream,
    may_restore: bool,
    add_network_files: impl FnOnce(&SharePlan, Option<&Image>, &mut Setup),
    notify: &(dyn Fn(&str) + Sync),
) -> Result<Prepared, BootError> {
    let mut stopwatch = Stopwatch::start("prepare");
    check_shares(settings)?;
    let machine = machine::spec(settings, machine::choose(settings, notify)?)?;
    let pull = |name| Image::obtain(name, settings, CachePolicy::Reuse, &Progress::in_lines(notify));
    let image = settings.image().map(pull).transpose()?;
    stopwatch.lap("choose the machine and the image");
    let (origin, scratch_disk, mut plan) = std::thread::scope(|scope| {
        let load = || (load_guest(settings, &machine, control, may_restore, notify), disk::create_scratch(settings));
        let loading = std::thread::Builder::new().spawn_scoped(scope, load)?;
        let plan = SharePlan::new(settings);
        let (origin, scratch_disk) = loading.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        Ok::<_, BootError>((origin?, scratch_disk?, plan))
    })?;
    stopwatch.lap("load the guest, make the scratch disk and plan the shares");
    let fork = plan.attach_overlays(settings)?;
    let take =
        |name| kept::KeptDiskStore::of(settings.user()).acquire(name, BaseRoot::of(image.as_ref()), settings, notify);
    let kept_disk = settings.keep().map(take).transpose()?.flatten();
    let is_kept = kept_disk.is_some();
    for notice in &plan.notices {
        notify(notice);
    }
    let mut entropy = [0; _];
    rustix::rand::getrandom(&mut entropy, rustix::rand::GetRandomFlags::empty()).map_err(io::Error::from)?;
    let mut setup = plan.guest_setup(settings, entropy, is_kept);
    add_network_files(&plan, image.as_ref(), &mut setup);
    let (image_env, image_disk) = image.map(|image| (image.record.env, image.disk)).unzip();
    let disks = [
        (SCRATCH_DISK, DiskMode::Scratch, Some(scratch_disk)),
        (KEPT_DISK, DiskMode::Persistent, kept_disk),
        (IMAGE_DISK, DiskMode::ReadOnly, image_disk),
    ];
    let (disk_specs, disks) = disks
        .into_iter()
        .filter_map(|(serial, mode, file)| Some((DiskSpec { serial: serial.to_owned(), mode }, file?)))
        .unzip();
    stopwatch.lap("take the kept disk and write the set-up");
    let spec = VmSpec {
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
    };
    stopwatch.lap("gather the guard's rules and prepare the journal");
    Ok(Prepared { origin, machine, spec, disks, setup, plan, fork, image_env })
}

/// Gives the VMM the snapshot if there is one, and otherwise the kernel.
fn load_guest(
    settings: &Settings,
    machine: &MachineSpec,
    control: &UnixStream,
    may_restore: bool,
    notify: &dyn Fn(&str),
) -> Result<Origin, BootError> {
    let find_snapshot = || {
        let recipe = SnapshotRecipe::new(settings, machine, &Kernel::cached_unverified(settings)?)?;
        Some((BootSource::Snapshot(recipe.entry.open()?), Origin::Snapshot(recipe)))
    };
    let (source, origin) = match may_restore.then(find_snapshot).flatten() {
        Some(found) => found,
        None => {
            let kernel = Kernel::obtain(settings, CachePolicy::Reuse, notify)?;
            let modules = kernel.modules(settings).unwrap_or_default();
            let startup = Startup { modules, balloon_modules: kernel.balloon_modules.clone(), is_for_snapshot: false };
            let files = initrd::kernel_files(&kernel, &startup, &machine.kind)?;
            (BootSource::Kernel(files), Origin::Kernel(SnapshotRecipe::new(settings, machine, &kernel)))
        }
    };
    // If the VMM has gone, the boot notices that, and reports how it ended.
    machine.send(&source, control).ok_or_trace("send the machine's specification");
    Ok(origin)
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
