//! Random calls and random undos, each of which must restore exactly the tree that there was.

use serde_json::json;
use vmtool_tests::{Project, Session, shared_vm};

use super::{tree, undo};
use crate::model::Random;

/// Returns a shell command that changes the tree, or fails. It adds the changes that are hard to undo to those of
/// [`Random::operation`].
fn operation(random: &mut Random) -> String {
    let (path, other, number) = (random.path(), random.path(), random.below(900) + 100);
    match random.below(24) {
        0 => format!("chmod {} {path}", ["000", "444", "555", "200"][usize::try_from(number % 4).unwrap()]),
        1 => "chmod -R u+rwX .".to_owned(),
        2 => format!("[ ! -L {path} ] && truncate -s {} {path}", number * 3000),
        3 => format!("[ -f {path} ] && exec 3<>{path} && rm {path} && echo {number} >&3"),
        4 => format!("touch -h -d @{number} {path}"),
        5 => format!("mv -T {path} swap && mv -T {other} {path}; mv -T swap {other}"),
        6 => format!("cp -aT {path} {other}"),
        7 => format!("[ -f {path} ] && fallocate -p -l 2 {path}"),
        8 => format!("echo {number} > \"{path}\"$'\\xff \\n'"),
        _ => random.operation(),
    }
}

/// In each round the guest makes a few random calls, and an undo goes back to a recent call or undo. `first_call` is the
/// number that the session's next call gets.
fn undo_at_random(project: &Project, session: &mut Session, first_call: u64, seed: u64, rounds: u32) {
    let mut random = Random(seed);
    let script = |random: &mut Random, count| {
        (0..count).map(|_| format!("({}) 2>/dev/null || true\n", operation(random))).collect::<String>()
    };
    project.host(&format!("mkfifo pipe; {}", script(&mut random, 40)));
    // The name of each call and undo, with the tree before it.
    let mut moments = Vec::new();
    let mut history = String::new();
    let mut call = first_call;
    for _ in 0..rounds {
        for _ in 0..=random.below(3) {
            let count = random.below(12);
            let command = script(&mut random, count);
            moments.push((call.to_string(), tree(project)));
            history += &format!("call {call}:\n{command}");
            assert_eq!(session.call("exec", json!({"command": command}))["exitCode"], 0);
            call += 1;
        }
        let back = usize::try_from(random.below(6)).unwrap().min(moments.len() - 1);
        let (target, expected) = moments[moments.len() - 1 - back].clone();
        let before = tree(project);
        let name = undo(project, &format!("--to {target}"));
        history += &format!("{name} to {target}\n");
        assert_eq!(tree(project), expected, "seed {seed}:\n{}", &history[history.len().saturating_sub(4000)..]);
        // An undo that had nothing to do has no name.
        if name.starts_with("undo:") {
            moments.push((name, before));
        }
    }
    session.sh("chmod -R u+rwX .; rm -rf ./*");
    undo(project, &format!("--to {first_call}"));
    assert_eq!(tree(project), moments[0].1, "seed {seed}, back to the start");
    project.host("chmod -R u+rwX .");
}

#[test]
fn every_undo_gives_the_identical_tree() {
    let (project, mut session) = shared_vm();
    let first_call = session.last_call() + 1;
    undo_at_random(&project, &mut session, first_call, 1, 10);
}

mod slow {
    use super::*;

    #[test]
    fn every_undo_gives_the_identical_tree_with_the_journal_on_this_disk() {
        let project = Project::default();
        undo_at_random(&project, &mut project.serve(&[]), 1, 2, 80);
    }

    #[test]
    fn every_undo_gives_the_identical_tree_with_the_journal_on_another() {
        let state = tempfile::tempdir_in("/dev/shm").unwrap();
        let mut project = Project::default();
        project.env.insert("XDG_STATE_HOME".into(), state.path().display().to_string());
        undo_at_random(&project, &mut project.serve(&[]), 1, 3, 80);
    }
}
