//! Chooses a VM's processors and memory, within what the host and this process's cgroup allow.

use std::path::Path;

use crate::config::{MIN_MEMORY, Size};

const MAX_DEFAULT_CPUS: u8 = 8;
/// Emulated processors spend much of their time keeping in step.
const MAX_DEFAULT_EMULATED_CPUS: u8 = 2;
/// Build tools start a compiler on each processor, and a compiler can need about this much.
const MIB_PER_CPU: u64 = 1024;
/// A linker or a browser can need this much, however few processors there are.
const BASE_MEMORY_MIB: u64 = 4096;

/// The processors and the memory of a VM.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct VmSize {
    pub cpus: u8,
    pub memory: Size,
}

/// What this process may use of the host.
#[derive(Clone, Copy)]
pub(crate) struct HostResources {
    cores: u8,
    memory_bytes: u64,
}

impl HostResources {
    pub fn detect() -> Self {
        let system = rustix::system::sysinfo();
        let installed = system.totalram * u64::from(system.mem_unit);
        let limit = cgroup_memory_limit(|path| std::fs::read_to_string(path).ok());
        Self {
            // This heeds the affinity mask and the cgroup's CPU quota.
            cores: std::thread::available_parallelism().map_or(1, |count| count.get().try_into().unwrap_or(u8::MAX)),
            memory_bytes: installed.min(limit.unwrap_or(u64::MAX)),
        }
    }

    /// Returns the size of a VM for which the user may have chosen `cpus` or `memory`. Their choice always stands.
    pub fn size_vm(self, cpus: Option<u8>, memory: Option<Size>, is_emulated: bool) -> VmSize {
        // The other half is for the host's programs, and for its own cache of the guest's files. The result is a whole
        // number of huge pages.
        let available_mib = ((self.memory_bytes >> 21) & !1).max(MIN_MEMORY.bytes() >> 20);
        let by_cores = if is_emulated {
            // The devices need a core as well.
            (self.cores - 1).clamp(1, MAX_DEFAULT_EMULATED_CPUS)
        } else {
            self.cores.min(MAX_DEFAULT_CPUS)
        };
        let by_memory = match memory {
            Some(_) => u8::MAX,
            None => available_mib.div_ceil(MIB_PER_CPU).try_into().unwrap_or(u8::MAX),
        };
        let cpus = cpus.unwrap_or(by_cores.min(by_memory));
        let wanted_mib = BASE_MEMORY_MIB.max(u64::from(cpus) * MIB_PER_CPU);
        VmSize { cpus, memory: memory.unwrap_or(Size::from_mib(wanted_mib.min(available_mib))) }
    }
}

/// Returns the lowest limit on the memory of this process's cgroup and its ancestors, in version 1 or 2 of cgroups.
fn cgroup_memory_limit(read: impl Fn(&Path) -> Option<String>) -> Option<u64> {
    let mut limits = Vec::new();
    for line in read("/proc/self/cgroup".as_ref())?.lines() {
        let (controllers, cgroup) = line.split_once(':')?.1.split_once(":/")?;
        let (hierarchy, files) = match controllers {
            "" => ("/sys/fs/cgroup", &["memory.max", "memory.high"][..]),
            _ if controllers.split(',').any(|name| name == "memory") => {
                ("/sys/fs/cgroup/memory", &["memory.limit_in_bytes"][..])
            }
            _ => continue,
        };
        // A container may have its own cgroup mounted as the top one, which the last ancestor covers.
        for folder in Path::new(cgroup).ancestors().map(|ancestor| Path::new(hierarchy).join(ancestor)) {
            // A file without a limit holds `max`.
            limits.extend(files.iter().filter_map(|file| read(&folder.join(file))?.trim().parse::<u64>().ok()));
        }
    }
    limits.into_iter().min()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn host(cores: u8, memory_mib: u64) -> HostResources {
        HostResources { cores, memory_bytes: memory_mib << 20 }
    }

    fn size(cpus: u8, memory_mib: u64) -> VmSize {
        VmSize { cpus, memory: Size::from_mib(memory_mib) }
    }

    #[test]
    fn the_default_is_a_gib_for_each_processor_but_at_least_four() {
        assert_eq!(host(32, 65536).size_vm(None, None, false), size(8, 8192));
        assert_eq!(host(6, 65536).size_vm(None, None, false), size(6, 6144));
        assert_eq!(host(2, 65536).size_vm(None, None, false), size(2, 4096));
        assert_eq!(host(32, 65536).size_vm(Some(16), None, false), size(16, 16384));
    }

    #[test]
    fn an_emulated_vm_leaves_a_core_to_its_devices() {
        for (cores, cpus) in [(1, 1), (2, 1), (3, 2), (32, 2)] {
            assert_eq!(host(cores, 65536).size_vm(None, None, true), size(cpus, 4096));
        }
    }

    #[test]
    fn little_memory_on_the_host_lowers_both_defaults() {
        assert_eq!(host(16, 7803).size_vm(None, None, false), size(4, 3900));
        assert_eq!(host(64, 2048).size_vm(None, None, false), size(1, 1024));
        assert_eq!(host(64, 100).size_vm(None, None, false), size(1, 128));
    }

    #[test]
    fn the_users_choice_stands() {
        assert_eq!(host(2, 2048).size_vm(Some(4), None, false), size(4, 1024));
        assert_eq!(host(8, 2048).size_vm(None, Some(Size::from_mib(3000)), false), size(8, 3000));
    }

    fn limit_with(files: &[(&str, &str)]) -> Option<u64> {
        cgroup_memory_limit(|path| Some(files.iter().find(|(name, _)| path == Path::new(name))?.1.to_owned()))
    }

    #[test]
    fn the_lowest_limit_of_a_cgroup_and_its_ancestors_counts() {
        let files = [
            ("/proc/self/cgroup", "0::/user.slice/app.scope\n"),
            ("/sys/fs/cgroup/user.slice/app.scope/memory.max", "max\n"),
            ("/sys/fs/cgroup/user.slice/app.scope/memory.high", "3000\n"),
            ("/sys/fs/cgroup/user.slice/memory.max", "2000\n"),
        ];
        assert_eq!([2, 3, 4].map(|count| limit_with(&files[..count])), [None, Some(3000), Some(2000)]);
    }

    #[test]
    fn a_container_on_version_1_of_cgroups_has_its_limit_at_the_top() {
        let cgroups = ("/proc/self/cgroup", "5:cpu,cpuacct:/docker/1\n4:memory:/docker/1\n0::/\n");
        assert_eq!(limit_with(&[cgroups, ("/sys/fs/cgroup/memory/memory.limit_in_bytes", "1000\n")]), Some(1000));
    }
}
