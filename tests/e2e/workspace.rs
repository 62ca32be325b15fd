//! The workspace as a file system.

use vmtool_tests::{Project, Session, setting};

/// Prints all that a script can have left in a folder, but for what differs between two copies.
const DESCRIBE: &str = "find . -mindepth 1 \\( -type d -printf '%p d %m\\n' -o -printf '%p %y %m %n %s %l %U:%G\\n' \\) | LC_ALL=C sort | cat -v";

/// Runs `script` in the guest and, in another folder, on the host: their output and their traces must be the same.
#[track_caller]
fn same_as_host(project: &Project, session: &mut Session, name: &str, script: &str) -> String {
    let on_host = project.host(&format!("mkdir ../{name}; cd ../{name}; exec 2>&1\n{script}"));
    assert_eq!(session.sh(&format!("mkdir {name}; cd {name}\n{script}")), on_host);
    let expected = project.host(&format!("cd ../{name}; {DESCRIBE}"));
    assert_eq!(project.host(&format!("cd {name}; {DESCRIBE}")), expected);
    assert_eq!(session.sh(&format!("cd {name}; {DESCRIBE}")), expected);
    on_host
}

#[test]
fn files_behave_as_on_the_hosts_own_disk() {
    let project = Project::default();
    let mut session = project.serve(&[]);
    let mut check = |name, script| same_as_host(&project, &mut session, name, script);
    assert_eq!(check("modes", "printf '#!/bin/sh\\necho ok\\n' > s; chmod 751 s; stat -c %a s; ./s"), "751\nok\n");
    check(
        "more-modes",
        "umask 027; touch a; mkdir d; chmod 2770 d; mkdir d/e; touch b; chmod 0 b; ! cat b; mkdir r; touch r/x; chmod 400 r; ls r; chmod 700 r",
    );
    check(
        "links",
        "echo a > a; ln a b; ln -s /etc/nowhere c; ln c d; echo more >> b; cat a; rm a; stat -c %h b; readlink d; mkfifo p; ! ln . e",
    );
    check(
        "times",
        "touch -d '2001-02-03 04:05:06.123456789 UTC' a; touch -a -d '1969-01-01 00:00:00.5 UTC' a; ln -s a l; touch -h -d @5 l; TZ=UTC stat -c '%x %y' a l",
    );
    check(
        "sparse",
        "truncate -s 10G a; echo end >> a; test $(stat -c %b a) -lt 100; cp a b; test $(stat -c %b b) -lt 100; tail -c 4 b; seq 9999 > c; fallocate -p -l 8192 c; md5sum c",
    );
    check(
        "unlinked",
        "echo old > a; exec 3<> a 4< a; rm a; echo new > a; echo written >&3; chmod 600 /dev/fd/3; sleep .5; echo again >&3; cat <&4; stat -Lc %h /dev/fd/4; cat a",
    );
    check(
        "read-only-open",
        "exec 3> a; chmod 444 a; echo one >&3; sleep .5; echo two >&3; cat a; ! (echo three 2>/dev/null >> a)",
    );
    check(
        "renames",
        "mkdir -p a/b c/d e; echo x > a/b/f; (cd a/b; mv ../../a ../../z; cat f; echo y > g); ! mv -T z c; mv -T z e; echo 1 > p; echo 2 > q; exec 3< q; mv p q; cat q - <&3",
    );
    check(
        "names",
        "touch $'\\xff\\xfe' $'new\\nline' ' ' $(printf 'n%.0s' $(seq 255)); ! touch $(printf 'n%.0s' $(seq 256)); ls -b",
    );
    check(
        "deep",
        "n=$(printf 'd%.0s' $(seq 200)); for i in $(seq 25); do mkdir $n; cd -P $n; done; echo deep > f; cat f",
    );
    check(
        "changing",
        "python3 -ISc \"import os\nfor n in range(600): open(str(n), 'w').close()\nseen = []\nfor e in os.scandir():\n  if e.name.isdigit(): seen.append(e.name); os.rename(e.name, 'x' + e.name)\nprint(len(seen), len(set(seen)))\"",
    );
    assert_eq!(
        check(
            "wal",
            "sqlite3 d.db 'pragma journal_mode=wal; create table t(x); insert into t values(1); pragma integrity_check'"
        ),
        "wal\nok\n"
    );
    assert_eq!(check("locks", "exec 3> l; flock 3; flock -n l true || echo $?; sync l ."), "1\n");
    assert_eq!(
        session.sh("flock l flock -n \"$(grep -m1 -o '/[^ ]*/project' /proc/mounts)/l\" true || echo $?"),
        "1\n"
    );
    assert_eq!(session.sh("stat -c '%i %u %g %z %y' modes/s ."), project.host("stat -c '%i %u %g %z %y' modes/s ."));
}

#[test]
fn the_guests_root_cannot_leave_the_share_or_make_devices() {
    let project = Project::default();
    project.write(project.outside("secret"), "host only");
    project.host("ln -s ../secret up; ln -s $(dirname $PWD) out; mkdir moved");
    let mut session = project.serve(&["--root"]);
    assert_eq!(session.sh("not cat up out/secret /run/vmtool/shares/0/../secret 2>/dev/null; echo guest > up; not mknod null c 1 3 2>/dev/null; touch mine"), "");
    let inside =
        session.begin_until_ready("cd moved; echo ready; until [ -e /workspace/go ]; do sleep .1; done; touch escaped");
    project.host("mv moved ../moved; touch go");
    assert_eq!(session.finish(inside)["result"]["exitCode"], 1);
    assert_eq!(project.host("cat ../secret; ls ../moved; test -O mine; test ! -e null"), "host only");
}

#[test]
fn a_full_host_disk_reaches_the_program_and_the_workspace_may_be_its_own_mount() {
    let project = Project::default();
    let guest = "cat marker; echo y > back; head -c 5M /dev/zero 2>&1 > big | grep -o \"No space left\"; rm big; echo again > big; cat big";
    let inside = format!(
        "mount -t tmpfs -o size=1M small $PWD; cd $PWD; echo marked > marker; {} exec -- sh -c '{guest}'; cat back",
        setting("VMTOOL_BIN")
    );
    let mut command = project.command("unshare");
    command.args(["--map-current-user", "--keep-caps", "--mount", "sh", "-ec", &inside]);
    assert_eq!(vmtool_tests::run(&mut command).ok(), "marked\nNo space left\nagain\ny\n");
}

/// Makes and walks `count` files with the host's descriptors limited; returns the VMM's heap in KiB.
pub fn walk_under_a_low_limit(count: u32) -> u32 {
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
    let (vmm, _) = vmtool_tests::descendants(session.child.id())
        .into_iter()
        .find(|(_, command)| command.contains("__vmm"))
        .unwrap();
    let status = std::fs::read_to_string(format!("/proc/{vmm}/status")).unwrap();
    status.split("RssAnon:").nth(1).unwrap().split_whitespace().next().unwrap().parse().unwrap()
}

#[test]
fn many_files_need_few_descriptors() {
    assert_ne!(walk_under_a_low_limit(20_000), 0);
}
