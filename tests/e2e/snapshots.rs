//! Starting from a snapshot. Each test has its own cache, since it depends on which snapshots exist.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::time::{SystemTime, UNIX_EPOCH};

use serde_json::{Value, json};
use vmtool_tests::{Project, setting, wait_until};

fn project_with(config: &str) -> Project {
    let mut project = Project::default();
    project.use_own_cache_folder();
    project.configure(config);
    project.env.insert("VMTOOL_LOG".into(), "info".into());
    project
}

fn status(project: &Project) -> Value {
    serde_json::from_str::<Value>(&project.run_vmtool("status --json").stdout).unwrap()["snapshot"].take()
}

fn snapshot_file(project: &Project) -> PathBuf {
    project.host("ls ~/.cache/vmtool/snapshots/*.snapshot").trim().into()
}

fn wait_for_snapshot(project: &Project) {
    wait_until("the snapshot is made", 600, || !project.host("find ~/.cache -name '*.snapshot'").is_empty());
}

/// Runs a script, checks where its VM has started from, and returns its output.
#[track_caller]
fn exec(project: &Project, options: &[&str], from_snapshot: bool, script: &str) -> String {
    let outcome = project.exec(options, script);
    assert_eq!(outcome.code, Some(0), "{outcome:?}");
    assert!(outcome.stderr.contains(&format!("from_snapshot={from_snapshot}")), "{outcome:?}");
    outcome.stdout
}

fn damage(project: &Project) {
    let file = File::options().read(true).write(true).open(snapshot_file(project)).unwrap();
    let (mut byte, middle) = ([0], file.metadata().unwrap().len() / 2);
    file.read_exact_at(&mut byte, middle).unwrap();
    file.write_all_at(&[byte[0] ^ 1], middle).unwrap();
}

fn seconds_now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs()
}

#[test]
fn the_first_start_leaves_a_snapshot_whose_clones_share_no_randomness_and_have_the_time() {
    let project = project_with("");
    project.write("file", "only in the workspace");
    assert_eq!(status(&project)["state"], "absent");
    // Under QEMU 7.2 a boot with several processors now and then panics, and this test boots twice.
    let cpus = if setting("VMTOOL_TEST_BACKEND") == "kvm" { "2" } else { "1" };
    let options = ["--cpus", cpus, "--memory", "512M", "--env", "MARKER=only in the session"];
    exec(&project, &options, false, "cat file");
    wait_for_snapshot(&project);

    let content = std::fs::read(snapshot_file(&project)).unwrap();
    for private in ["only in the workspace", "only in the session", project.workspace.to_str().unwrap()] {
        assert!(memchr::memmem::find(&content, private.as_bytes()).is_none(), "the snapshot holds {private:?}");
    }

    // `/etc/hostname` is written during the boot, before any call has set the clock.
    let script = "head -c 16 /dev/urandom | od -An -tx8; cat /proc/sys/kernel/random/boot_id; stat -c %Y /etc/hostname
        taskset -c 0 sleep 0.01; taskset -c $(($(nproc) - 1)) sleep 0.01";
    let [first, second] = [(); 2].map(|()| {
        let before = seconds_now();
        let lines: Vec<_> = exec(&project, &options, true, script).lines().map(str::to_owned).collect();
        assert!((before - 1..=seconds_now()).contains(&lines[2].parse().unwrap()), "{lines:?} after {before}");
        lines
    });
    assert_ne!(first[0], second[0]);
    assert_ne!(first[1], second[1]);
}

#[test]
fn a_damaged_snapshot_is_replaced_after_a_cold_boot() {
    let project = project_with("");
    assert!(project.run_vmtool("setup").stdout.ends_with("snapshot: ready\n"));
    damage(&project);
    assert_eq!(exec(&project, &[], false, "echo works"), "works\n");
    wait_for_snapshot(&project);
    assert!(status(&project)["lastFailure"].as_str().unwrap().contains("the snapshot is damaged"));
    exec(&project, &[], true, "true");
}

#[test]
fn a_request_to_the_file_server_needs_no_exit_to_the_vmm() {
    let project = Project::default();
    let mut session = project.serve(&[]);
    let mut total = |method, script| {
        session.sh(script);
        let counts = session.call(method, json!({}));
        counts.as_object().unwrap().values().map(|count| count.as_u64().unwrap()).sum::<u64>()
    };
    let requests = total("unstable/requestCounts", "true");
    let exits = total("unstable/exitCounts", "true");
    assert_eq!(exits > 0, setting("VMTOOL_TEST_BACKEND") == "kvm");
    assert_eq!(total("unstable/exitCounts", "for n in {1..100}; do echo $n > $n; done"), exits);
    assert!(total("unstable/requestCounts", "true") > requests + 200);
}

mod slow {
    use super::*;

    #[test]
    fn the_key_turns_snapshots_off() {
        let project = project_with("");
        project.run_vmtool("setup");
        project.configure("snapshot = false\n");
        assert_eq!(status(&project)["state"], "off");
        exec(&project, &[], false, "true");
        assert!(!project.run_vmtool("setup").stdout.contains("snapshot"));
    }

    #[test]
    fn other_sizes_or_another_kernel_do_not_get_the_snapshot() {
        let project = project_with("");
        project.run_vmtool("setup --cpus 1 --memory 512M");
        let state = |options: &str| {
            let json = project.run_vmtool(&format!("status --json {options}")).stdout;
            serde_json::from_str::<Value>(&json).unwrap()["snapshot"]["state"].take()
        };
        assert_eq!(state("--cpus 1 --memory 512M"), "ready");
        assert_eq!(state("--cpus 2 --memory 512M"), "absent");
        assert_eq!(state("--cpus 1 --memory 513M"), "absent");
        project.host("touch ~/.cache/vmtool/kernel/*/vmlinux");
        assert_eq!(state("--cpus 1 --memory 512M"), "absent");
    }

    #[test]
    fn a_snapshot_that_keeps_failing_is_given_up_until_setup_is_run() {
        let project = project_with("");
        project.run_vmtool("setup");
        damage(&project);
        exec(&project, &[], false, "true");
        wait_for_snapshot(&project);
        File::create(snapshot_file(&project)).unwrap();
        exec(&project, &[], false, "true");
        assert_eq!(status(&project)["state"], "failed");
        project.run_vmtool("setup");
        exec(&project, &[], true, "true");
    }

    #[test]
    fn one_snapshot_serves_vms_with_other_disks() {
        let project = project_with("");
        project.run_vmtool("setup");
        exec(&project, &["--keep", "work"], true, "echo kept > ~/file");
        assert_eq!(exec(&project, &["--keep", "work"], true, "cat ~/file"), "kept\n");
        exec(&project, &["--disk", "1G"], true, "! test -e ~/file");
    }

    #[test]
    fn gc_deletes_a_snapshot_that_has_not_been_used_for_a_day() {
        let project = project_with("");
        project.run_vmtool("setup");
        assert!(project.run_vmtool("gc").stdout.contains("Snapshots that were used in the last day keep"));
        project.host("touch -d '-25 hours' ~/.cache/vmtool/snapshots/*");
        assert!(!project.run_vmtool("gc").stdout.starts_with("Freed 0.0"));
        assert_eq!(status(&project)["cachedBytes"], 0);
    }
}
