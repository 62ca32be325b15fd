//! The VM's disks are made cheaply, and give the host back the space of deleted files.

use std::os::unix::fs::MetadataExt;

use vmtool_tests::{Project, Session, find_helper, wait_until};

/// Returns how many MiB of the host's disk the VM's writable disks take.
fn allocated_mib(session: &Session) -> u64 {
    let vmm = find_helper(session.child.id(), "__vmm").unwrap();
    let holder = find_helper(vmm, "-accel").unwrap_or(vmm);
    let files = std::fs::read_dir(format!("/proc/{holder}/fd")).unwrap();
    let files = files.filter_map(|entry| std::fs::metadata(entry.ok()?.path()).ok());
    let disks = files.filter(|file| file.len() == DISK_MIB << 20).map(|file| (file.ino(), file.blocks() >> 11));
    disks.collect::<std::collections::BTreeMap<_, _>>().values().sum()
}

/// The size of the tests' disks, which tells them from the VMM's other files.
const DISK_MIB: u64 = 777;

mod slow {
    use super::*;

    #[test]
    fn the_scratch_disk_and_a_kept_disk_shrink_when_a_file_is_deleted() {
        let project = Project::default();
        let mut session = project.serve(&["--root", "--keep", "work", "--disk", &DISK_MIB.to_string()]);
        for file in ["/tmp/large", "/opt/large"] {
            session.sh(&format!("seq 9999 > {file}.kept; head -c 100M /dev/zero | tr '\\0' x > {file}; sync"));
            let peak = allocated_mib(&session);
            // The agent measures the scratch disk once a second.
            session.sh(&format!("sleep 2; rm {file}"));
            wait_until(&format!("the space of {file} is back"), 60, || allocated_mib(&session) + 90 < peak);
            session.sh(&format!("echo 3 > /proc/sys/vm/drop_caches; seq 9999 | cmp - {file}.kept"));
        }
    }

    #[test]
    fn only_the_first_start_runs_mke2fs_until_gc_removes_its_template() {
        let mut project = Project::default();
        project.use_own_cache_folder();
        project.host("mkdir ~/bin; printf '#!/bin/sh\\necho >> %s\\nexec /sbin/mke2fs \"$@\"' ~/runs > ~/bin/mke2fs");
        project.host("chmod +x ~/bin/mke2fs");
        project.env.insert("PATH".into(), format!("{}/bin:{}", project.env["HOME"], project.env["PATH"]));
        for _ in 0..2 {
            assert_eq!(project.exec(&[], "echo data > /tmp/file; sync; cat /tmp/file").ok(), "data\n");
            assert_eq!(project.host("wc -l < ~/runs"), "1\n");
        }
        project.host("test -d ~/.cache/vmtool/scratch");
        project.run_vmtool("gc").ok();
        project.host("test ! -e ~/.cache/vmtool/scratch");
    }
}
