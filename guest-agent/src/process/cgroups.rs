//! A cgroup for each command, through which its whole tree is killed and its lack of memory is seen.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

/// Every command's cgroup lies under this one, whose limits leave the agent and the kernel room to work.
const COMMANDS: &str = "/sys/fs/cgroup/commands";
const RESERVED_MEMORY: u64 = 32 << 20;
/// A process takes about this much memory before it has done anything.
const MEMORY_PER_PROCESS: u64 = 256 << 10;

pub struct Cgroup {
    path: PathBuf,
    kills_before: u64,
    was_killed: bool,
}

/// Cgroups whose command has ended. They are used again once empty, as a removed one lives on in the kernel for as
/// long as any page that it read stays cached.
pub struct Cgroups {
    made: u64,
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
        fs::write(commands.join("cgroup.subtree_control"), "+memory")?;
        fs::write(commands.join("memory.max"), for_commands.to_string())?;
        fs::write(commands.join("pids.max"), (for_commands / MEMORY_PER_PROCESS).to_string())?;
        Ok(Self { made: 0, released: Vec::new() })
    }

    pub fn acquire(&mut self) -> io::Result<Cgroup> {
        while let Some(index) = self.released.iter().rposition(Cgroup::is_empty) {
            let cgroup = self.released.swap_remove(index);
            // Some kernels go on killing whatever enters a cgroup that was killed once.
            if !cgroup.was_killed {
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

/// Kills every command and background job, and says whether all are gone.
pub fn kill_all() -> bool {
    let mut all = Cgroup { path: COMMANDS.into(), kills_before: 0, was_killed: false };
    all.kill();
    all.is_empty()
}

/// The process ids of every command and background job.
pub fn all_commands() -> Vec<String> {
    let cgroups = fs::read_dir(COMMANDS)
        .into_iter()
        .flatten()
        .flatten()
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    let lists = cgroups.filter_map(|cgroup| fs::read_to_string(cgroup.path().join("cgroup.procs")).ok());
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
