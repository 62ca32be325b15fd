//! What a fork stores, and that it survives kills and a full disk.

use serde_json::json;
use vmtool_tests::{Project, Session, descendants, have_ended, kill, wait_until};

use super::{EXACT_TREE, IN_FORK, folder_of, list, repository};

/// Returns the number of files and folders, and the sum of the files' sizes, that the fork `name` has stored.
fn stored(project: &Project, name: &str) -> (usize, u64) {
    let sizes =
        project.host(&format!(r"find {} -type f -printf '%s\n' -o -printf '0\n'", folder_of(project, name).display()));
    (sizes.lines().count(), sizes.lines().map(|size| size.parse::<u64>().unwrap()).sum())
}

#[test]
fn a_fork_stores_only_what_has_changed_and_can_be_copied() {
    let project = Project::default();
    project.run_vmtool("fork new of-nothing").ok();
    project.host(
        "mkdir big doomed; for d in big doomed; do yes text | head -c 10M | split -b 100K - $d/; done; echo 0 > f",
    );
    project.run_vmtool("fork new a").ok();
    assert_eq!(stored(&project, "a").0, stored(&project, "of-nothing").0);

    let mut session = project.serve(IN_FORK);
    session.sh("cat big/* | wc -c; mv big moved; rm -r doomed; echo a >> f");
    let (_, bytes) = stored(&project, "a");
    assert!(bytes < 200 << 10, "{bytes} bytes are stored");

    project.run_vmtool("fork new b --from a").ok();
    session.sh("echo later >> f");
    let look = "ls; cat moved/* | wc -c; cat f";
    let in_copy = project.exec(&["--fork", "b"], &format!("echo b >> f; {look}; rm moved/aa")).ok();
    assert_eq!(in_copy, "f\nmoved\n10485760\n0\na\nb\n");
    assert_eq!(
        session.sh(&format!("{look}; mkdir -p locked/in; chmod 0 locked/in locked")),
        "f\nmoved\n10485760\n0\na\nlater\n"
    );
    drop(session);
    removing_it_names_what_would_be_lost(&project);
}

fn removing_it_names_what_would_be_lost(project: &Project) {
    let unconfirmed = project.run_vmtool("fork rm a");
    assert!(
        unconfirmed.stdout.contains("has work that is not merged") && unconfirmed.stdout.contains("doomed"),
        "{unconfirmed:?}"
    );
    unconfirmed.refused("pass --yes");
    let folder = folder_of(project, "a");
    project.run_vmtool("fork rm a --yes").ok();
    assert_eq!(project.host(&format!("ls -A {}", folder.parent().unwrap().display())), "b\nof-nothing\n");
}

/// Kills all of a session's processes in the middle of heavy work, `kills` times. Each new session finds whole files.
fn survives_kills(kills: u32) {
    const WORK: &str = "for round in $(seq 1000); do
        for f in d*/f*; do echo $round >> $f; mv $f ${f%/*}/t; mv ${f%/*}/t $f; done
        mv d* d$round-$RANDOM; cp -r d* copy; rm -r copy; git add -A; git commit -qm $round; echo ready; done";
    // A kill may leave git's locks, a copy, or one file under its temporary name, as it would on the host.
    const CHECK: &str = "find .git -name '*.lock' -delete; rm -rf copy; head -qn1 d*/* | uniq -c | xargs
        if [ -e d*/t ]; then mv d*/t $(echo d*)/f$RANDOM$RANDOM; fi
        git fsck --no-dangling --no-progress >&2 2> /dev/null; git status > /dev/null";
    let project = repository();
    project.host("mkdir d; for i in $(seq 30); do echo lower > d/f$i; done");
    let before = project.host(EXACT_TREE);
    for round in 0..kills {
        let mut session = project.serve(IN_FORK);
        assert_eq!(session.sh(CHECK), "30 lower\n");
        session.begin_until_ready(WORK);
        std::thread::sleep(std::time::Duration::from_millis((round * 137 % 900).into()));
        let running = descendants(session.child.id());
        kill(session.helper_pid("__vmm"));
        kill(session.child.id());
        wait_until("the session's processes have ended", 60, || have_ended(&running));
    }
    assert_eq!(project.serve(IN_FORK).sh(CHECK), "30 lower\n");
    assert_eq!(list(&project)[0]["inUse"], false);
    project.run_vmtool("fork diff a --stat").ok();
    assert_eq!(project.host(EXACT_TREE), before);
}

#[test]
fn a_fork_survives_a_kill_during_heavy_work() {
    survives_kills(1);
}

#[test]
fn a_full_state_disk_gives_enospc_and_a_note_and_loses_nothing() {
    let project = Project::default();
    project.host("mkdir -p ~/.local/state; head -c 6M /dev/urandom > large; echo lower > small");
    let before = project.host(EXACT_TREE);
    let script = "mount -t tmpfs -o size=4M state ~/.local/state; exec $0 serve --fork a --no-undo";
    let mut session = Session::start(&mut project.in_namespace(script));
    for change in ["echo x >> large", "head -c 6M /dev/zero > filler"] {
        let text = session.text("bash", json!({"command": change}));
        assert!(text.contains("No space left") && text.contains("[vmtool: ") && text.contains("fork"), "{text}");
    }
    let printed = session.sh("rm filler; echo upper >> small; cat small; md5sum large");
    assert_eq!(printed, format!("lower\nupper\n{}", project.host("md5sum large")));
    assert_eq!(project.host(EXACT_TREE), before);
}

mod slow {
    #[test]
    fn a_fork_survives_many_kills() {
        super::survives_kills(12);
    }
}
