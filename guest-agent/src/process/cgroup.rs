//! Gives each command a cgroup, through which the agent kills its whole process tree and detects OOM kills.
//!
//! Commands see their common parent as the root of the hierarchy. So the cgroups that a container engine makes are within
//! the same limits.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use rustix::fs::{Mode, OFlags};
use vmtool_protocol::setup::MEMORY_PER_PROCESS;
use vmtool_trace::OrTrace;

/// The parent of every command's cgroup. Its limits leave the agent and the kernel room to work.
const PARENT_CGROUP: &str = "/sys/fs/cgroup";
/// The cgroup of the Docker daemon.
const DAEMON_CGROUP: &str = "/sys/fs/cgroup/dockerd";
/// How much of the free memory is withheld from commands.
const RESERVED_MEMORY: u64 = 32 << 20;

/// The cgroups in which Docker and Podman put their containers.
const CONTAINER_PARENTS: [&str; 2] = ["docker", "libpod_parent"];

/// The real root of the hierarchy, which no path leads to once the commands' parent covers it.
static ROOT: OnceLock<File> = OnceLock::new();

/// The cgroup of one command.
///
/// Its control files stay open, because opening them would take a large part of a short command's time.
pub struct Cgroup {
    path: PathBuf,
    procs: File,
    events: File,
    memory_events: File,
    /// The number of OOM kills in this cgroup before the current command started.
    earlier_oom_kills: u64,
    was_killed: bool,
}

impl Cgroup {
    fn create(path: PathBuf) -> io::Result<Self> {
        fs::create_dir(&path)?;
        Ok(Self {
            procs: File::options().write(true).open(path.join("cgroup.procs"))?,
            events: File::open(path.join("cgroup.events"))?,
            memory_events: File::open(path.join("memory.events"))?,
            path,
            earlier_oom_kills: 0,
            was_killed: false,
        })
    }

    /// Returns a descriptor for `cgroup.procs`. A process joins the cgroup by writing `0` to it.
    pub fn clone_procs_file(&self) -> io::Result<File> {
        self.procs.try_clone()
    }

    /// Kills every process in the cgroup.
    pub fn kill(&mut self) {
        self.was_killed = true;
        kill_cgroup(&self.path);
    }

    /// Whether the OOM killer has killed a process of the current command.
    pub fn ran_out_of_memory(&self) -> bool {
        self.oom_kills() > self.earlier_oom_kills
    }

    /// Whether every process in the cgroup has exited.
    pub fn is_empty(&self) -> bool {
        read_counter(&self.events, "populated ") == 0
    }

    fn oom_kills(&self) -> u64 {
        read_counter(&self.memory_events, "oom_kill ")
    }
}

/// Hands out the commands' cgroups, and enforces the limit on their total number of processes.
///
/// A cgroup is reused once it is empty. Removing it would not free it, because the kernel keeps a removed cgroup for as
/// long as any page that it read stays cached.
pub struct CgroupPool {
    /// How many cgroups have been created. Each is named by its number.
    created_count: u64,
    process_limit: u64,
    /// The parent's `pids.current`.
    parent_process_count: File,
    /// The parent's `cgroup.events`.
    parent_events: File,
    /// The parent's `memory.events`, which includes the cgroups below it.
    parent_memory_events: File,
    /// The parent's `memory.events.local`, which does not.
    parent_local_memory_events: File,
    /// The cgroups that were killed at the process limit. They are killed by path, which does not set `was_killed`.
    killed_at_limit: HashSet<PathBuf>,
    has_unreported_limit_kill: bool,
    /// The cgroups whose command has ended. Background jobs may still run in them.
    released: Vec<Cgroup>,
}

impl CgroupPool {
    /// Creates the parent cgroup, with limits on memory and processes that follow from the guest's free memory.
    pub fn new() -> io::Result<Self> {
        let sysinfo = rustix::system::sysinfo();
        let free_memory = sysinfo.freeram * u64::from(sysinfo.mem_unit);
        let memory_limit = free_memory.saturating_sub(RESERVED_MEMORY).max(RESERVED_MEMORY);
        let process_limit = memory_limit / MEMORY_PER_PROCESS;

        cover_root_with_parent()?;
        let parent = Path::new(PARENT_CGROUP);
        fs::write(parent.join("cgroup.subtree_control"), "+memory +pids")?;
        fs::write(parent.join("memory.max"), memory_limit.to_string())?;
        fs::write(parent.join("pids.max"), process_limit.to_string())?;
        Ok(Self {
            created_count: 0,
            process_limit,
            parent_process_count: File::open(parent.join("pids.current"))?,
            parent_events: File::open(parent.join("cgroup.events"))?,
            parent_memory_events: File::open(parent.join("memory.events"))?,
            parent_local_memory_events: File::open(parent.join("memory.events.local"))?,
            killed_at_limit: HashSet::new(),
            has_unreported_limit_kill: false,
            released: Vec::new(),
        })
    }

    /// Kills the command or the container that has the most processes, if all commands together have reached 90% of the limit.
    ///
    /// Otherwise a fork bomb would hold every process slot forever.
    pub fn enforce_process_limit(&mut self) {
        let process_count = read_counter(&self.parent_process_count, "");
        if process_count < self.process_limit / 10 * 9 {
            return;
        }
        let count_in =
            |cgroup: &Path| File::open(cgroup.join("pids.current")).map_or(0, |file| read_counter(&file, ""));
        if let Some(largest) = leaf_cgroups().into_iter().max_by_key(|cgroup| count_in(cgroup)) {
            kill_cgroup(&largest);
            tracing::debug!(process_count, "killed the command with the most processes");
            self.has_unreported_limit_kill |= self.killed_at_limit.insert(largest);
        }
    }

    /// Returns whether a command has been killed at the process limit since this was last called.
    pub fn take_limit_kill(&mut self) -> bool {
        std::mem::take(&mut self.has_unreported_limit_kill)
    }

    /// Returns an empty cgroup, which is a released one if possible.
    pub fn acquire(&mut self) -> io::Result<Cgroup> {
        while let Some(index) = self.released.iter().rposition(Cgroup::is_empty) {
            let cgroup = self.released.swap_remove(index);
            let was_killed_at_limit = self.killed_at_limit.remove(&cgroup.path);
            if !was_killed_at_limit && !cgroup.was_killed {
                return Ok(Cgroup { earlier_oom_kills: cgroup.oom_kills(), ..cgroup });
            }
            // A killed cgroup is not reused, because some kernels also kill every process that joins it later.
            fs::remove_dir(cgroup.path).ok_or_trace("remove a killed cgroup");
        }
        self.created_count += 1;
        Cgroup::create(Path::new(PARENT_CGROUP).join(self.created_count.to_string()))
    }

    /// Returns a new cgroup for the Docker daemon.
    pub fn acquire_for_daemon(&mut self) -> io::Result<Cgroup> {
        self.created_count += 1;
        Cgroup::create(format!("{DAEMON_CGROUP}-{}", self.created_count).into())
    }

    /// Returns how many processes the OOM killer has killed in any command or container.
    pub fn oom_kills(&self) -> u64 {
        read_counter(&self.parent_memory_events, "oom_kill ")
    }

    /// Whether a container has ever reached a memory limit of its own, for which the VM's size is not to blame.
    pub fn has_met_inner_limit(&self) -> bool {
        read_counter(&self.parent_memory_events, "oom ") > read_counter(&self.parent_local_memory_events, "oom ")
    }

    /// Takes back a cgroup whose command has ended.
    pub fn release(&mut self, cgroup: Cgroup) {
        self.released.push(cgroup);
    }

    /// Whether every command and background job has ended.
    pub fn all_are_empty(&self) -> bool {
        read_counter(&self.parent_events, "populated ") == 0
    }
}

/// Creates the commands' parent cgroup, makes it the root of the agent's cgroup namespace, and mounts it over the real
/// root. The agent itself stays outside it.
fn cover_root_with_parent() -> io::Result<()> {
    let root = Path::new(PARENT_CGROUP);
    let parent = root.join("commands");
    // The controllers that only containers use are enabled later, by `delegate_all_controllers`.
    fs::write(root.join("cgroup.subtree_control"), "+memory +pids")?;
    fs::create_dir(&parent)?;
    fs::write(parent.join("cgroup.procs"), "0")?;
    crate::sys::unshare_cgroup_namespace()?;
    fs::write(root.join("cgroup.procs"), "0")?;
    ROOT.set(File::open(root)?).ok();
    Ok(rustix::mount::mount_bind(&parent, root)?)
}

fn write_to_root(name: &str, value: &str) -> io::Result<()> {
    let root = ROOT.get().ok_or(io::ErrorKind::NotFound)?;
    let control = rustix::fs::openat(root, name, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?;
    Ok(rustix::io::write(control, value.as_bytes()).map(drop)?)
}

/// Lets containers be given limits on processors and I/O too.
pub fn delegate_all_controllers() {
    for controller in ["+cpu", "+cpuset", "+io"] {
        // With this controller at the root, the scheduler no longer treats each session as a group. So each command's
        // cgroup becomes one.
        let enable_below = |()| fs::write(Path::new(PARENT_CGROUP).join("cgroup.subtree_control"), controller);
        write_to_root("cgroup.subtree_control", controller).and_then(enable_below).ok_or_trace("enable a controller");
    }
}

/// Has the kernel free this much memory in the whole guest, least recently used first. It needs Linux 5.19.
pub fn reclaim_memory(kibibytes: u64) -> io::Result<()> {
    write_to_root("memory.reclaim", &format!("{kibibytes}K"))
}

/// Whether a process runs in a cgroup that a container engine has made.
pub fn has_containers() -> bool {
    let is_populated = |events: File| read_counter(&events, "populated ") != 0;
    CONTAINER_PARENTS
        .iter()
        .any(|parent| File::open(format!("{PARENT_CGROUP}/{parent}/cgroup.events")).is_ok_and(is_populated))
}

/// Whether a container engine has run a container in this VM.
pub fn has_had_containers() -> bool {
    CONTAINER_PARENTS.iter().any(|parent| Path::new(PARENT_CGROUP).join(parent).exists())
}

/// Kills every command, background job and container.
pub fn kill_all_commands() {
    kill_cgroup(PARENT_CGROUP.as_ref());
}

/// Returns the process ids of every command, background job and container.
pub fn all_command_pids() -> Vec<String> {
    let mut pids = Vec::new();
    for cgroup in leaf_cgroups() {
        if let Ok(procs) = fs::read_to_string(cgroup.join("cgroup.procs")) {
            pids.extend(procs.lines().map(str::to_owned));
        }
    }
    pids
}

fn kill_cgroup(cgroup: &Path) {
    fs::write(cgroup.join("cgroup.kill"), "1").ok_or_trace("kill a cgroup");
}

/// Reads the current number after `label` in one of a cgroup's short control files. Returns 0 if there is none.
fn read_counter(file: &File, label: &str) -> u64 {
    let mut bytes = [0; 512];
    let length = file.read_at(&mut bytes, 0).unwrap_or(0);
    String::from_utf8_lossy(&bytes[..length])
        .lines()
        .find_map(|line| line.strip_prefix(label)?.parse().ok())
        .unwrap_or(0)
}

/// Returns the paths of the cgroups that can hold processes: those of commands, in use or released, and of containers.
fn leaf_cgroups() -> Vec<PathBuf> {
    let mut leaves = Vec::new();
    let mut pending = vec![PathBuf::from(PARENT_CGROUP)];
    while let Some(cgroup) = pending.pop() {
        // A folder's link count is 2 plus the number of its subfolders.
        if cgroup.metadata().is_ok_and(|stat| stat.nlink() <= 2) {
            leaves.push(cgroup);
            continue;
        }
        let entries = fs::read_dir(cgroup).into_iter().flatten().flatten();
        pending.extend(
            entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).map(|entry| entry.path()),
        );
    }
    leaves
}
