//! A cgroup for each command, through which its whole tree is killed and its lack of memory is seen.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use vmtool_protocol::setup::MEMORY_PER_PROCESS;

/// Every command's cgroup lies under this one, whose limits leave the agent and the kernel room to work.
const COMMANDS: &str = "/sys/fs/cgroup/commands";
const RESERVED_MEMORY: u64 = 32 << 20;

pub struct Cgroup {
    path: PathBuf,
    kills_before: u64,
    was_killed: bool,
}

/// Cgroups whose command has ended. They are used again once empty, as a removed one lives on in the kernel for as
/// long as any page that it read stays cached.
pub struct Cgroups {
    made: u64,
    process_limit: u64,
    /// Those killed for taking nearly all processes, by other means than their `Cgroup`.
    culled: HashSet<PathBuf>,
    has_unreported_cull: bool,
    released: Vec<Cgroup>,
}

impl Cgroups {
    pub fn new() -> io::Result<Self> {
        let memory = rustix::system::sysinfo();
        let for_commands =
            (memory.freeram * u64::from(memory.mem_unit)).saturating_sub(RESERVED_MEMORY).max(RESERVED_MEMORY);
        let commands = Path::new(COMMANDS);
        fs::write("/sys/fs/cgroup/cgroup.subtree_control", "+memory +pids")?;
        fs::create_dir(commands)?;
        fs::write(commands.join("cgroup.subtree_control"), "+memory +pids")?;
        fs::write(commands.join("memory.max"), for_commands.to_string())?;
        let process_limit = for_commands / MEMORY_PER_PROCESS;
        fs::write(commands.join("pids.max"), process_limit.to_string())?;
        Ok(Self { made: 0, process_limit, culled: HashSet::new(), has_unreported_cull: false, released: Vec::new() })
    }

    /// If processes are about to run out, kills the command that has most. A fork bomb would else hold them for ever.
    pub fn cull(&mut self) {
        let count = |cgroup: &Path| fs::read_to_string(cgroup.join("pids.current")).ok()?.trim().parse::<u64>().ok();
        if count(COMMANDS.as_ref()) < Some(self.process_limit / 10 * 9) {
            return;
        }
        if let Some(greediest) = each_command().max_by_key(|cgroup| count(cgroup)) {
            fs::write(greediest.join("cgroup.kill"), "1").ok();
            self.has_unreported_cull |= self.culled.insert(greediest);
        }
    }

    pub fn take_cull(&mut self) -> bool {
        std::mem::take(&mut self.has_unreported_cull)
    }

    pub fn acquire(&mut self) -> io::Result<Cgroup> {
        while let Some(index) = self.released.iter().rposition(Cgroup::is_empty) {
            let cgroup = self.released.swap_remove(index);
            // Some kernels go on killing whatever enters a cgroup that was killed once.
            if !self.culled.remove(&cgroup.path) && !cgroup.was_killed {
                return Ok(Cgroup { kills_before: cgroup.counter("memory.events", "oom_kill"), ..cgroup });
            }
            fs::remove_dir(cgroup.path).ok();
        }
        self.made += 1;
        let path = Path::new(COMMANDS).join(self.made.to_string());
        fs::create_dir(&path)?;
        Ok(Cgroup { path, kills_before: 0, was_killed: false })
    }

    pub fn release(&mut self, cgroup: Cgroup) {
        self.released.push(cgroup);
    }
}

fn of_all() -> Cgroup {
    Cgroup { path: COMMANDS.into(), kills_before: 0, was_killed: false }
}

/// Whether every command and background job has ended.
pub fn none_runs() -> bool {
    of_all().is_empty()
}

pub fn kill_all() {
    of_all().kill();
}

fn each_command() -> impl Iterator<Item = PathBuf> {
    let entries = fs::read_dir(COMMANDS).into_iter().flatten().flatten();
    entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).map(|entry| entry.path())
}

/// The process ids of every command and background job.
pub fn all_commands() -> Vec<String> {
    let lists = each_command().filter_map(|cgroup| fs::read_to_string(cgroup.join("cgroup.procs")).ok());
    lists.flat_map(|list| list.lines().map(str::to_owned).collect::<Vec<_>>()).collect()
}

impl Cgroup {
    /// A process joins by writing `0` to this.
    pub fn entrance(&self) -> io::Result<File> {
        File::options().write(true).open(self.path.join("cgroup.procs"))
    }

    pub fn kill(&mut self) {
        self.was_killed = true;
        fs::write(self.path.join("cgroup.kill"), "1").ok();
    }

    pub fn ran_out_of_memory(&self) -> bool {
        self.counter("memory.events", "oom_kill") > self.kills_before
    }

    fn is_empty(&self) -> bool {
        self.counter("cgroup.events", "populated") == 0
    }

    fn counter(&self, file: &str, name: &str) -> u64 {
        let text = fs::read_to_string(self.path.join(file)).unwrap_or_default();
        text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok()).unwrap_or(0)
    }
}
