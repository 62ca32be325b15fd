//! Random calls and random undos, each of which must lead to the very tree that there was.

use serde_json::json;
use vmtool_tests::Project;

use super::{tree, undo};
use crate::model::Random;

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

fn travel(seed: u64, rounds: u32, state: Option<&std::path::Path>) {
    let mut project = Project::default();
    project.env.extend(state.map(|folder| ("XDG_STATE_HOME".to_owned(), folder.display().to_string())));
    let mut random = Random(seed);
    let script = |random: &mut Random, count| {
        (0..count).map(|_| format!("({}) 2>/dev/null || true\n", operation(random))).collect::<String>()
    };
    project.host(&format!("mkfifo pipe; {}", script(&mut random, 40)));
    let mut session = project.serve(&[]);
    // Each call and undo, with the tree before it.
    let (mut moments, mut history, mut calls) = (Vec::new(), String::new(), 0);
    for _ in 0..rounds {
        for _ in 0..=random.below(3) {
            let count = random.below(12);
            let command = script(&mut random, count);
            calls += 1;
            moments.push((calls.to_string(), tree(&project)));
            history += &format!("call {calls}:\n{command}");
            assert_eq!(session.call("exec", json!({"command": command}))["exitCode"], 0);
        }
        let (back, before) = (usize::try_from(random.below(6)).unwrap().min(moments.len() - 1), tree(&project));
        let (target, expected) = moments[moments.len() - 1 - back].clone();
        let name = undo(&project, &format!("--to {target}"));
        history += &format!("{name} to {target}\n");
        assert_eq!(tree(&project), expected, "seed {seed}:\n{}", &history[history.len().saturating_sub(4000)..]);
        moments.extend(name.starts_with("undo:").then_some((name, before)));
    }
    session.sh("chmod -R u+rwX .; rm -rf ./*");
    undo(&project, "--to 1");
    assert_eq!(tree(&project), moments[0].1, "seed {seed}, back to the start");
    project.host("chmod -R u+rwX .");
}

#[test]
fn every_undo_gives_the_identical_tree() {
    travel(1, 10, None);
}

mod slow {
    #[test]
    fn every_undo_gives_the_identical_tree_with_the_journal_on_this_disk() {
        super::travel(2, 80, None);
    }

    #[test]
    fn every_undo_gives_the_identical_tree_with_the_journal_on_another() {
        super::travel(3, 80, Some(tempfile::tempdir_in("/dev/shm").unwrap().path()));
    }
}
