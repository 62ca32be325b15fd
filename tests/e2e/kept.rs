//! `--keep`, `--guest-dir` and `vmtool disk`.

use serde_json::{Value, json};
use vmtool_tests::{Outcome, Project, Session, descendants, have_ended, kill, run, setting, wait_until};

const DISKS: &str = "~/.local/share/vmtool/disks";

/// Runs `vmtool disk`.
fn disk(project: &Project, arguments: &[&str]) -> Outcome {
    run(project.vmtool(&["disk"]).args(arguments))
}

fn list_disks(project: &Project) -> Value {
    serde_json::from_str(&disk(project, &["list", "--json"]).ok()).unwrap()
}

/// Returns a project whose home folder is outside `/tmp`, and that folder. A kept disk preserves the home folder, so with
/// the usual one below `/tmp` it would preserve `/tmp` too.
fn project_with_home_outside_tmp() -> (Project, tempfile::TempDir) {
    let mut project = Project::default();
    let home = tempfile::tempdir_in("/var/tmp").unwrap();
    project.env.insert("HOME".into(), home.path().display().to_string());
    (project, home)
}

#[test]
fn home_and_system_changes_outlive_the_vm_and_a_kill_until_a_reset() {
    let (project, _home) = project_with_home_outside_tmp();
    let plant = "echo login > ~/token; echo tool > /usr/bin/planted; rm /usr/bin/tac; touch /tmp/gone /run/gone";
    project.exec(&["--keep", "work", "--root", "--disk", "1G"], plant).ok();
    project.host(&format!("/sbin/e2fsck -fn {DISKS}/work/disk.ext4; test ! -e ~/token"));

    let mut session = project.serve(&["--keep", "work", "--root"]);
    the_next_vm_has_the_changes_but_no_temporary_files(&mut session);
    a_disk_in_use_is_listed_and_cannot_be_reset(&project);
    a_second_session_gets_a_throw_away_disk(&project);
    a_kill_leaves_a_sound_disk_with_all_that_was_synced(&project, session);
    a_reset_deletes_the_disk(&project);
}

fn the_next_vm_has_the_changes_but_no_temporary_files(session: &mut Session) {
    let look = "cat ~/token /usr/bin/planted; not ls /usr/bin/tac 2>&-; test ! -e /tmp/gone; test ! -e /run/gone";
    assert_eq!(session.sh(look), "login\ntool\n");
}

fn a_disk_in_use_is_listed_and_cannot_be_reset(project: &Project) {
    let work = &list_disks(project)[0];
    assert_eq!(
        json!([work["name"], work["root"]["name"], work["sizeBytes"], work["inUse"]]),
        json!(["work", "host tools", 1 << 30, true])
    );
    disk(project, &["reset", "work", "--yes"]).refused("is in use");
}

fn a_second_session_gets_a_throw_away_disk(project: &Project) {
    let second = project.exec(&["--keep", "work"], "test ! -e ~/token && echo lost > ~/second");
    assert!(second.code == Some(0) && second.stderr.contains("gets a throw-away disk"), "{second:?}");
}

fn a_kill_leaves_a_sound_disk_with_all_that_was_synced(project: &Project, mut session: Session) {
    session.sh("echo synced > ~/late; sync ~/late");
    session.begin_until_ready("cd; for n in $(seq 99999); do mkdir $n; seq 9999 > $n/file; echo ready; done");
    let helpers = descendants(session.child.id());
    kill(session.child.id());
    wait_until("the VM has gone", 30, || have_ended(&helpers));
    let after = project.exec(&["--keep", "work", "--root"], "cat ~/token ~/late; test ! -e ~/second");
    assert!(after.stderr.contains("the last VM with the disk work ended without flushing it"), "{after:?}");
    assert_eq!(after.ok(), "login\nsynced\n");
    project.host(&format!("/sbin/e2fsck -fn {DISKS}/work/disk.ext4"));
}

fn a_reset_deletes_the_disk(project: &Project) {
    disk(project, &["reset", "work"]).refused("--yes");
    assert_eq!(disk(project, &["reset", "work", "--yes"]).ok(), "Deleted the disk work.\n");
    assert_eq!(list_disks(project), json!([]));
    assert_eq!(project.host(&format!("ls -A {DISKS}")), "");
    disk(project, &["reset", "work", "--yes"]).refused("there is no disk work");
}

#[test]
fn a_guest_dir_is_the_guests_own_and_is_kept_for_a_project_that_the_user_names() {
    let project = Project::default();
    project.configure(&format!("[projects.{:?}]\nkeep = 'mine'\nguest-dirs = ['node_modules']", project.workspace));
    project.write("node_modules/native", "host\n");
    let mut session = project.serve(&["--guest-dir", "web/.next"]);
    assert_eq!(session.sh("ls -A node_modules; echo guest > node_modules/native; touch web/.next/page web/shared"), "");
    let by_host_path = project.workspace.join("node_modules/native");
    assert_eq!(session.text("read", json!({"path": by_host_path})), "guest\n");
    assert_eq!(project.host("cat node_modules/*; find web | sort"), "host\nweb\nweb/.next\nweb/shared\n");

    project.host("rm -r node_modules web");
    assert_eq!(session.sh("cat node_modules/native; ls web/.next; touch node_modules/more"), "guest\npage\n");
    assert_eq!(project.host("find . -type f"), "");
    drop(session);
    assert_eq!(project.exec(&[], "ls node_modules").ok(), "more\nnative\n");
}

#[test]
fn a_guest_dir_is_not_made_through_a_symlink() {
    let project = Project::default();
    project.host("ln -s ~ link");
    project.exec(&["--guest-dir", "link/made"], "true").refused("is a symlink or a file");
    project.host("test ! -e ~/made");
}

#[test]
fn a_disk_of_version_1_opens_and_one_that_does_not_fit_is_left_alone() {
    let (project, _home) = project_with_home_outside_tmp();
    let fixture = setting("VMTOOL_TEST_SOURCE") + "/tests/disks/1";
    project.host(&format!(
        "mkdir -p {DISKS}/old; cd {DISKS}/old; cp {fixture}/disk.json .; /sbin/mke2fs -q -t ext4 disk.ext4 64M
         cd {fixture}; sed \"s/@OWN@/own-$(printf %s {}/vendor | sha256sum | cut -d' ' -f1)/\" contents |
         /sbin/debugfs -w -f - {DISKS}/old/disk.ext4",
        project.workspace.display()
    ));
    let keep = ["--keep", "old", "--guest-dir", "vendor"];
    let first = project.exec(&keep, "cat /usr/local/planted vendor/planted && test ! -e /usr/bin/tac");
    assert!(first.stderr.contains("host tools has changed since the disk old was last used"), "{first:?}");
    assert_eq!(first.ok(), "planted\nplanted\n");

    for (change, cause) in [
        (
            "s/host tools/an image/; /lastRoot/s/: .*/: \"other\"/",
            "guest system (an image), and cannot be used with host tools",
        ),
        ("s/\"version\": 1/\"version\": 2/", "upgrade vmtool"),
        ("d", "disk.json is missing or damaged"),
    ] {
        let sum = format!("cat {DISKS}/old/* | md5sum");
        let before = project.host(&format!("sed -i '{change}' {DISKS}/old/disk.json; {sum}"));
        project.exec(&keep, "true").refused(cause);
        assert_eq!(project.host(&sum), before);
    }
    assert!(disk(&project, &["list"]).ok().contains("unknown"));
    disk(&project, &["reset", "old", "--yes"]).ok();
}

#[test]
fn a_path_is_refused_as_the_name_of_a_disk() {
    Project::default().exec(&["--keep", "../old"], "true").refused("a disk's name");
}
