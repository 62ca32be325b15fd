//! A cgroup for each command, through which its whole tree is killed and its lack of memory is seen.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use vmtool_protocol::setup::MEMORY_PER_PROCESS;

/// Every command's cgroup lies under this one, whose limits leave the agent and the kernel room to work.
const COMMANDS: &str = "/sys/fs/cgroup/commands";
const RESERVED_MEMORY: u64 = 32 << 20;

/// Its files stay open, as opening them takes a good part of a short command's time.
pub struct Cgroup {
    path: PathBuf,
    processes: File,
    events: File,
    memory_events: File,
    kills_before: u64,
    was_killed: bool,
}

/// Cgroups whose command has ended. They are used again once empty, as a removed one lives on in the kernel for as
/// long as any page that it read stays cached.
pub struct Cgroups {
    made: u64,
    process_limit: u64,
    process_count: File,
    events: File,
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
        Ok(Self {
            made: 0,
            process_limit,
            process_count: File::open(commands.join("pids.current"))?,
            events: File::open(commands.join("cgroup.events"))?,
            culled: HashSet::new(),
            has_unreported_cull: false,
            released: Vec::new(),
        })
    }

    /// If processes are about to run out, kills the command that has most. A fork bomb would else hold them for ever.
    pub fn cull(&mut self) {
        if number_in(&self.process_count, "") < self.process_limit / 10 * 9 {
            return;
        }
        let count = |cgroup: &Path| File::open(cgroup.join("pids.current")).map_or(0, |file| number_in(&file, ""));
        if let Some(greediest) = each_command().max_by_key(|cgroup| count(cgroup)) {
            kill(&greediest);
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
                return Ok(Cgroup { kills_before: cgroup.kills(), ..cgroup });
            }
            fs::remove_dir(cgroup.path).ok();
        }
        self.made += 1;
        let path = Path::new(COMMANDS).join(self.made.to_string());
        fs::create_dir(&path)?;
        Ok(Cgroup {
            processes: File::options().write(true).open(path.join("cgroup.procs"))?,
            events: File::open(path.join("cgroup.events"))?,
            memory_events: File::open(path.join("memory.events"))?,
            path,
            kills_before: 0,
            was_killed: false,
        })
    }

    pub fn release(&mut self, cgroup: Cgroup) {
        self.released.push(cgroup);
    }

    /// Whether every command and background job has ended.
    pub fn are_empty(&self) -> bool {
        number_in(&self.events, "populated ") == 0
    }
}

/// Kills every command and background job.
pub fn kill_all() {
    kill(COMMANDS.as_ref());
}

fn kill(cgroup: &Path) {
    fs::write(cgroup.join("cgroup.kill"), "1").ok();
}

/// The number after `label` in one of a cgroup's short files, as it is now.
fn number_in(file: &File, label: &str) -> u64 {
    let mut bytes = [0; 512];
    let length = file.read_at(&mut bytes, 0).unwrap_or(0);
    String::from_utf8_lossy(&bytes[..length])
        .lines()
        .find_map(|line| line.strip_prefix(label)?.parse().ok())
        .unwrap_or(0)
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
        self.processes.try_clone()
    }

    pub fn kill(&mut self) {
        self.was_killed = true;
        kill(&self.path);
    }

    pub fn ran_out_of_memory(&self) -> bool {
        self.kills() > self.kills_before
    }

    pub fn is_empty(&self) -> bool {
        number_in(&self.events, "populated ") == 0
    }

    fn kills(&self) -> u64 {
        number_in(&self.memory_events, "oom_kill ")
    }
}
