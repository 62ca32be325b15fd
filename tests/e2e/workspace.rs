//! The workspace as a file system.

use vmtool_tests::{Project, Session, run, setting, shared_root_vm, shared_vm, status_field};

/// Prints all that a script can have left in a folder, except what differs between two copies, such as times.
const DESCRIBE: &str = "find . -mindepth 1 \\( -type d -printf '%p d %m\\n' -o -printf '%p %y %m %n %s %l %U:%G\\n' \\) | LC_ALL=C sort | cat -v";

/// Runs `script` in the guest and, in another folder, on the host. Both runs must print the same and leave the same
/// files. Returns the output.
#[track_caller]
fn assert_same_as_host(script: &str) -> String {
    let (project, mut session) = shared_vm();
    let on_host = project.host(&format!("mkdir ../host; cd ../host; exec 2>&1\n{script}"));
    assert_eq!(session.sh(&format!("mkdir guest; cd guest\n{script}")), on_host);
    let expected = project.host(&format!("cd ../host; {DESCRIBE}"));
    assert_eq!(project.host(&format!("cd guest; {DESCRIBE}")), expected);
    assert_eq!(session.sh(&format!("cd guest; {DESCRIBE}")), expected);
    on_host
}

#[test]
fn a_script_can_be_made_executable() {
    assert_eq!(assert_same_as_host("printf '#!/bin/sh\\necho ok\\n' > s; chmod 751 s; stat -c %a s; ./s"), "751\nok\n");
}

#[test]
fn a_services_account_owns_its_files_in_the_guest_and_the_user_owns_them_on_the_host() {
    for options in [&[][..], &["--fork", "try"]] {
        let project = Project::default();
        project.write("data/old", "");
        let mut session = project.serve(options);
        let as_service = |session: &mut Session, script: &str| {
            let result =
                session.call("run", serde_json::json!({"command": format!("set -e; {script}"), "user": "4321"}));
            assert_eq!(result["exitCode"], 0, "{script}: {result}");
        };
        session.sh("sudo chown -R 4321:4321 data; sudo chmod 700 data; not ls data");
        as_service(&mut session, "umask 77; cd data; mkdir in; echo a > in/new; ln -s new in/link; mv in moved");
        // The guest forgets the files, and looks them up again.
        session.sh("sudo sh -c 'echo 3 > /proc/sys/vm/drop_caches'");
        as_service(
            &mut session,
            "echo b >> data/moved/new; echo c > data/old; test $(find data -uid 4321 -gid 4321 | wc -l) = 5",
        );
        session.sh("sudo chown $UID data; sudo chown -R 0:0 data/moved; rm -r data/moved; test $(stat -c %u:%g data) = $UID:4321");
        assert_eq!(project.host("find . ! -user $UID"), "");
    }
}

#[test]
fn modes_and_the_umask_work_as_on_the_host() {
    assert_same_as_host(
        "umask 027; touch a; mkdir d; chmod 2770 d; mkdir d/e; touch b; chmod 0 b; ! cat b; mkdir r; touch r/x; chmod 400 r; ls r; chmod 700 r",
    );
}

#[test]
fn links_and_fifos_work_as_on_the_host() {
    assert_same_as_host(
        "echo a > a; ln a b; ln -s /etc/nowhere c; ln c d; echo more >> b; cat a; rm a; stat -c %h b; readlink d; mkfifo p; ! ln . e",
    );
}

#[test]
fn times_keep_their_nanoseconds_and_can_be_before_1970() {
    assert_same_as_host(
        "touch -d '2001-02-03 04:05:06.123456789 UTC' a; touch -a -d '1969-01-01 00:00:00.5 UTC' a; ln -s a l; touch -h -d @5 l; TZ=UTC stat -c '%x %y' a l",
    );
}

#[test]
fn sparse_files_stay_sparse() {
    assert_same_as_host(
        "truncate -s 10G a; echo end >> a; test $(stat -c %b a) -lt 100; cp a b; test $(stat -c %b b) -lt 100; tail -c 4 b; seq 9999 > c; fallocate -p -l 8192 c; md5sum c",
    );
}

#[test]
fn an_open_file_stays_usable_after_it_is_deleted() {
    assert_same_as_host(
        "echo old > a; exec 3<> a 4< a; rm a; echo new > a; echo written >&3; chmod 600 /dev/fd/3; sleep .5; echo again >&3; cat <&4; stat -Lc %h /dev/fd/4; cat a",
    );
}

#[test]
fn an_open_file_stays_writable_after_it_is_made_read_only() {
    assert_same_as_host(
        "exec 3> a; chmod 444 a; echo one >&3; sleep .5; echo two >&3; cat a; ! (echo three 2>/dev/null >> a)",
    );
}

#[test]
fn renames_work_as_on_the_host() {
    assert_same_as_host(
        "mkdir -p a/b c/d e; echo x > a/b/f; (cd a/b; mv ../../a ../../z; cat f; echo y > g); ! mv -T z c; mv -T z e; echo 1 > p; echo 2 > q; exec 3< q; mv p q; cat q - <&3",
    );
}

#[test]
fn odd_and_long_names_work_as_on_the_host() {
    assert_same_as_host(
        "touch $'\\xff\\xfe' $'new\\nline' ' ' $(printf 'n%.0s' $(seq 255)); ! touch $(printf 'n%.0s' $(seq 256)); ls -b",
    );
}

#[test]
fn a_path_can_be_longer_than_path_max() {
    assert_same_as_host(
        "n=$(printf 'd%.0s' $(seq 200)); for i in $(seq 25); do mkdir $n; cd -P $n; done; echo deep > f; cat f",
    );
}

#[test]
fn a_folder_that_changes_while_it_is_listed_gives_each_name_once() {
    assert_same_as_host(
        "python3 -ISc \"import os\nfor n in range(600): open(str(n), 'w').close()\nseen = []\nfor e in os.scandir():\n  if e.name.isdigit(): seen.append(e.name); os.rename(e.name, 'x' + e.name)\nprint(len(seen), len(set(seen)))\"",
    );
}

#[test]
fn sqlite_works_with_a_write_ahead_log() {
    let script =
        "sqlite3 d.db 'pragma journal_mode=wal; create table t(x); insert into t values(1); pragma integrity_check'";
    assert_eq!(assert_same_as_host(script), "wal\nok\n");
}

#[test]
fn a_lock_excludes_another_process() {
    assert_eq!(assert_same_as_host("exec 3> l; flock 3; flock -n l true || echo $?; sync l ."), "1\n");
}

#[test]
fn a_lock_holds_at_both_paths_of_the_workspace() {
    let (_project, mut session) = shared_vm();
    assert_eq!(
        session.sh("flock l flock -n \"$(grep -m1 -o '/[^ ]*/project' /proc/mounts)/l\" true || echo $?"),
        "1\n"
    );
}

#[test]
fn inode_numbers_owners_and_times_are_the_hosts() {
    let (project, mut session) = shared_vm();
    session.sh("mkdir d; echo text > d/s; chmod 751 d/s");
    assert_eq!(session.sh("stat -c '%i %u %g %z %y' d/s ."), project.host("stat -c '%i %u %g %z %y' d/s ."));
}

#[test]
fn the_guests_root_cannot_follow_a_symlink_out_of_the_share() {
    let (project, mut session) = shared_root_vm();
    project.write(project.outside("secret"), "host only");
    project.host("ln -s ../secret up; ln -s $(dirname $PWD) out");
    assert_eq!(session.sh("not cat up out/secret /run/vmtool/shares/0/../secret 2>/dev/null; echo guest > up"), "");
    assert_eq!(project.read(project.outside("secret")), "host only");
    // The write has made a file of the guest's own.
    session.sh("rm $(readlink -f up)");
}

#[test]
fn the_guests_root_makes_no_device_and_only_files_of_the_user() {
    let (project, mut session) = shared_root_vm();
    assert_eq!(session.sh("not mknod null c 1 3 2>/dev/null; touch mine"), "");
    project.host("test -O mine; test ! -e null");
}

#[test]
fn the_guests_root_cannot_write_in_a_folder_that_has_left_the_share() {
    let (project, mut session) = shared_root_vm();
    project.host("mkdir moved");
    let inside =
        session.begin_until_ready("cd moved; echo ready; until [ -e /workspace/go ]; do sleep .1; done; touch escaped");
    project.host("mv moved ../moved; touch go");
    assert_eq!(session.finish(inside)["result"]["exitCode"], 1);
    assert_eq!(project.host("ls ../moved"), "");
}

#[test]
fn a_full_host_disk_reaches_the_program_and_the_workspace_may_be_its_own_mount() {
    let project = Project::default();
    let guest = "cat marker; echo y > back; head -c 5M /dev/zero 2>&1 > big | grep -o \"No space left\"; rm big; echo again > big; cat big";
    let script = format!(
        "mount -t tmpfs -o size=1M small $PWD; cd $PWD; echo marked > marker; $0 exec -- sh -c '{guest}'; cat back"
    );
    assert_eq!(run(&mut project.in_namespace(&script)).ok(), "marked\nNo space left\nagain\ny\n");
}

/// Makes and walks `count` files with the host's descriptors limited, and returns the VMM's heap in KiB.
pub fn walk_under_a_low_limit(count: u32) -> u64 {
    let project = Project::default();
    project.host(&format!(
        "seq {} | while read -r d; do mkdir $d; (cd $d; seq 1000 | xargs touch); done",
        count / 1000 - 2
    ));
    let mut session =
        Session::start(project.command("sh").args(["-c", "ulimit -n 1024; exec $0 serve", &setting("VMTOOL_BIN")]));
    let walked = session.sh("echo kept > k; exec 3< k; rm k; mkdir m; (cd m; seq 2000 | xargs touch); find . -type f -size 0 | wc -l; cat <&3");
    assert_eq!(walked, format!("{count}\nkept\n"));
    assert_eq!(session.sh("echo next > 1/1; cat 1/1"), "next\n");
    status_field(session.helper_pid("__vmm"), "RssAnon")
}

#[test]
fn many_files_need_few_descriptors() {
    assert_ne!(walk_under_a_low_limit(20_000), 0);
}
