//! `--read-only` and `--mount`.

use vmtool_tests::{Project, Session};

#[test]
fn what_is_read_only_stays_so_for_a_root_who_remounts_it() {
    let project = Project::default();
    project.host("mkdir d ../data ../out; echo a | tee f ../data/f ../single > ../beside");
    let data = project.outside("data").display().to_string();
    let options =
        ["--root", "--read-only", "--mount", &data, "--mount", "../out:/mnt/out:rw", "--mount", "../single:/mnt/one"];
    let mut session = project.serve(&options);
    each_mount_is_readable_and_a_single_file_comes_alone(&mut session, &data);
    only_the_writable_mount_can_be_changed(&project, &mut session, &data);
    the_hosts_changes_to_mounts_are_seen(&project, &mut session, &data);
}

fn each_mount_is_readable_and_a_single_file_comes_alone(session: &mut Session, data: &str) {
    assert_eq!(
        session.sh(&format!("cat f {data}/f /mnt/one; ls $(dirname $(readlink /mnt/one))")),
        "a\na\na\nsingle\n"
    );
}

fn only_the_writable_mount_can_be_changed(project: &Project, session: &mut Session, data: &str) {
    let snapshot = "find . ../data ../single -printf '%p %m %s %T@ %C@\\n'";
    let before = project.host(snapshot);
    for folder in ["/workspace", data] {
        session.sh(&format!("mount -o remount,bind,rw {folder}"));
        for change in [
            "echo b > f",
            "echo b >> f",
            "touch f",
            "touch new",
            "mkdir new",
            "ln f new",
            "ln -s f new",
            "mv f new",
            "rm f",
            "chmod 777 f",
            "chown 1 f",
            "fallocate -l 9 f",
        ] {
            let error = session.sh(&format!("cd {folder}; ! ({change}) 2>&1"));
            assert!(error.contains("Read-only file system"), "{change}: {error}");
        }
    }
    session.sh("not sh -c 'echo b > /mnt/one'; cd /run/vmtool/shares; for from in 0 1 2 3; do for to in 0 1 2 3; do not ln $from/f $to/stolen; done; done; echo made > /mnt/out/new");
    assert_eq!(project.host(snapshot), before);
    assert_eq!(project.host("cd ../out; ls; cat new"), "new\nmade\n");
}

fn the_hosts_changes_to_mounts_are_seen(project: &Project, session: &mut Session, data: &str) {
    project.host("echo b > ../new; mv ../new ../single; echo c > ../data/f");
    assert_eq!(session.sh(&format!("cat /mnt/one {data}/f")), "b\nc\n");
}

#[test]
fn the_folders_of_vmtool_and_pi_are_in_no_share() {
    let project = Project::default();
    project.write(project.outside("home/note"), "seen");
    let home = project.outside("home");
    project.host("mkdir -p ~/.pi/agent; touch ~/.pi/agent/auth.json");
    let mut session = project.serve(&["--root", "--force-workspace", "--workspace", home.to_str().unwrap()]);
    // The call's own audit log is in .local/state before the call runs.
    assert_eq!(session.sh("cat note; find .config .local/state .pi -mindepth 1"), "seen");
    session.denied("private", &["mkdir .config/vmtool", "mv .config moved", "mv .local moved"]);
}
