//! `--read-only` and `--mount`.

use vmtool_tests::Project;

#[test]
fn what_is_read_only_stays_so_for_a_root_who_remounts_it() {
    let project = Project::default();
    project.host("mkdir d ../data ../out; echo a | tee f ../data/f ../single > ../beside");
    let snapshot = "find . ../data ../single -printf '%p %m %s %T@ %C@\\n'";
    let before = project.host(snapshot);
    let data = project.outside("data");
    let options = [
        "--root",
        "--read-only",
        "--mount",
        data.to_str().unwrap(),
        "--mount",
        "../out:/mnt/out:rw",
        "--mount",
        "../single:/mnt/one",
    ];
    let mut session = project.serve(&options);
    assert_eq!(
        session.sh(&format!("cat f {}/f /mnt/one; ls $(dirname $(readlink /mnt/one))", data.display())),
        "a\na\na\nsingle\n"
    );

    for folder in ["/workspace", data.to_str().unwrap()] {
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
            let said = session.sh(&format!("cd {folder}; ! ({change}) 2>&1"));
            assert!(said.contains("Read-only file system"), "{change}: {said}");
        }
    }
    session.sh("not sh -c 'echo b > /mnt/one'; cd /run/vmtool/shares; for from in 0 1 2 3; do for to in 0 1 2 3; do not ln $from/f $to/stolen; done; done; echo made > /mnt/out/new");
    assert_eq!((project.host(snapshot), project.host("cd ../out; ls; cat new")), (before, "new\nmade\n".to_owned()));

    project.host("echo b > ../new; mv ../new ../single; echo c > ../data/f");
    assert_eq!(session.sh(&format!("cat /mnt/one {}/f", data.display())), "b\nc\n");
}

#[test]
fn our_own_folders_are_in_no_share() {
    let project = Project::default();
    project.write(project.outside("home/note"), "seen");
    let home = project.outside("home");
    project.host("mkdir -p ~/.pi/agent; touch ~/.pi/agent/auth.json");
    let mut session = project.serve(&["--root", "--force-workspace", "--workspace", home.to_str().unwrap()]);
    // By now the session's log is there too.
    assert_eq!(session.sh("cat note; find .config .local/state .pi -mindepth 1"), "seen");
    session.denied("private", &["mkdir .config/vmtool", "mv .config moved", "mv .local moved"]);
}
