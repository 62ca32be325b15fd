//! Random git commands in the guest and on the host, and random undos between them.

use serde_json::json;
use vmtool_tests::{Project, run};

use super::git::{STATE, repository};
use super::vmtool;
use crate::model::Random;

/// None of these changes a ref's value or what is staged, or removes an object that a reflog names.
const HOUSEKEEPING: [&str; 6] = [
    "git gc -q",
    "git pack-refs --all",
    "git repack -qd; git multi-pack-index write",
    "git commit-graph write --reachable --split",
    "git repack -qAd --write-midx --write-bitmap-index",
    "touch .git/index; git status -s",
];

fn pick<'a>(random: &mut Random, choices: &[&'a str]) -> &'a str {
    choices[usize::try_from(random.below(choices.len() as u64)).unwrap()]
}

fn command(random: &mut Random) -> String {
    let (branch, file) = (pick(random, &["a", "b", "a/c", "d/e"]), pick(random, &["f", "g"]));
    let (number, edit) =
        (random.below(1_000_000), format!("echo {} >> {file}; git add {file}", random.below(1_000_000)));
    match random.below(20) {
        0..=4 => format!("{edit}; git commit -qm {number}"),
        5 => edit,
        6 => format!("{edit}; git commit -q --amend -m {number}"),
        7 => format!("git branch -f {branch}"),
        8 => format!("git branch -D {branch}"),
        9 => format!("git checkout -qf {}", pick(random, &[branch, "main", "--detach"])),
        10 => "git reset -q --hard HEAD~".to_owned(),
        11 => format!("{edit}; git stash -q"),
        12 => format!("git stash drop -q stash@{{{}}}", number % 2),
        13 => format!("git tag -f -a -m {number} v{}", number % 2),
        14 => format!("git branch -M {branch} b"),
        15 | 16 => "git -c gc.reflogExpire=now -c gc.reflogExpireUnreachable=now gc -q --prune=now".to_owned(),
        _ => pick(random, &HOUSEKEEPING).to_owned(),
    }
}

struct Model {
    project: Project,
    history: String,
    host_commits: Vec<String>,
}

impl Model {
    fn is_readable(&self, commit: &str) -> bool {
        run(self.project.command("git").args(["rev-list", "--objects", "--quiet", commit])).code == Some(0)
    }

    /// Git itself may prune a commit that nothing points to any more. An undo may not.
    #[track_caller]
    fn check(&mut self, step: &str) {
        self.history += &format!("{step}\n");
        let fsck = run(self.project.command("sh").args(["-c", "git fsck --no-dangling && git -C ../other status -s"]));
        assert_eq!(fsck.code, Some(0), "{fsck:?} after:\n{}", self.history);
        let (readable, lost): (Vec<_>, Vec<_>) =
            self.host_commits.iter().cloned().partition(|commit| self.is_readable(commit));
        assert!(lost.is_empty() || step.contains("--prune=now"), "{lost:?} lost after:\n{}", self.history);
        self.host_commits = readable;
    }

    fn on_host(&mut self, script: &str) {
        let outcome =
            run(self.project.command("bash").args(["-c", &format!("({script}) >&2 && git rev-parse HEAD other")]));
        if script.contains("git commit -q") {
            self.host_commits.extend(outcome.stdout.lines().map(str::to_owned));
        }
        self.check(&format!("host: {script}"));
    }

    /// Returns the undo's name, if it was carried out.
    fn undo(&mut self, options: &str) -> Option<String> {
        let outcome = vmtool(&self.project, format!("undo --yes {options}").trim_end());
        assert!(matches!(outcome.code, Some(0 | 1)), "{outcome:?} after:\n{}", self.history);
        let name = outcome.stdout.split_whitespace().last().filter(|name| name.starts_with("undo:")).map(str::to_owned);
        self.check(&format!("undo {options}: {name:?} {}", outcome.stderr));
        name
    }
}

fn interleave(seed: u64, rounds: u32) {
    let (project, mut random) = (repository(""), Random(seed));
    // Git's maintenance in the background would only make each undo wait for it.
    project.host("git worktree add -q ../other; git config maintenance.auto false");
    let mut session = project.serve(&[]);
    let mut model = Model { project, history: format!("seed {seed}\n"), host_commits: Vec::new() };
    let mut moments = Vec::new();
    for call in 1..=rounds {
        let (before, script) =
            (model.project.host(STATE), format!("{}; {}", command(&mut random), command(&mut random)));
        session.call("exec", json!({"command": script}));
        model.check(&format!("call {call}: {script}"));
        moments.push(call.to_string());

        // With only housekeeping since, an undo and its redo are exact and meet no conflict.
        if random.below(3) == 0 {
            let after = model.project.host(STATE);
            model.on_host(pick(&mut random, &HOUSEKEEPING));
            let name = model.undo(&format!("--to {call}"));
            assert_eq!(model.project.host(STATE), before, "{}", model.history);
            if let Some(name) = name.filter(|_| random.below(2) == 0) {
                model.on_host(pick(&mut random, &HOUSEKEEPING));
                moments.extend(model.undo(&format!("--to {name}")));
                assert_eq!(model.project.host(STATE), after, "{}", model.history);
            }
        }
        for _ in 0..random.below(3) {
            let in_other = "head=$(git rev-parse HEAD); cd ../other; git reset -q --hard $head; git commit -q --allow-empty -m other";
            let script = if random.below(5) == 0 { in_other.to_owned() } else { command(&mut random) };
            model.on_host(&script);
        }
        if random.below(2) == 0 {
            let back = usize::try_from(random.below(5)).unwrap().min(moments.len() - 1);
            let force = pick(&mut random, &["", " --force", " --force"]);
            moments.extend(model.undo(&format!("--to {}{force}", moments[moments.len() - 1 - back])));
        }
    }
    // The session ends before its folders are removed.
    drop(session);
}

#[test]
fn no_undo_breaks_the_repository_or_loses_a_commit_of_the_hosts() {
    interleave(1, 15);
}

mod slow {
    #[test]
    fn nor_does_one_in_many_more_runs() {
        (7..11).for_each(|seed| super::interleave(seed, 40));
    }
}
