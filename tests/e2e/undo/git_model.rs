//! Random git commands in the guest and on the host, and random undos between them.

use serde_json::json;
use vmtool_tests::{Project, run};

use super::git::{STATE, shared_repository};
use crate::model::Random;

/// Git's maintenance commands. None of them changes a ref's value or what is staged, or removes an object that a
/// reflog names.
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

/// Returns a random git command, which may fail.
fn command(random: &mut Random) -> String {
    let (branch, file) = (pick(random, &["a", "b", "a/c", "d/e"]), pick(random, &["f", "g"]));
    let number = random.below(1_000_000);
    let edit = format!("echo {} >> {file}; git add {file}", random.below(1_000_000));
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

/// A repository under test, which is checked after every step.
struct Model {
    project: Project,
    /// The steps so far, for the message of a failure.
    history: String,
    /// The commits that the host has made, and that git has not pruned.
    host_commits: Vec<String>,
}

impl Model {
    fn is_readable(&self, commit: &str) -> bool {
        run(self.project.command("git").args(["rev-list", "--objects", "--quiet", commit])).code == Some(0)
    }

    /// Records a step, and checks that the repository is sound and has all the host's commits. Git itself may prune a
    /// commit that nothing points to, but an undo may not.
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
        let outcome = self.project.run_vmtool(&format!("undo --yes {options}"));
        assert!(matches!(outcome.code, Some(0 | 1)), "{outcome:?} after:\n{}", self.history);
        let name = outcome.stdout.split_whitespace().last().filter(|name| name.starts_with("undo:")).map(str::to_owned);
        self.check(&format!("undo {options}: {name:?} {}", outcome.stderr));
        name
    }
}

/// In each round the guest runs two git commands. Random commands on the host and random undos follow.
fn interleave(seed: u64, rounds: u32) {
    let (project, mut session) = shared_repository();
    let mut random = Random(seed);
    // Git's maintenance in the background would only make each undo wait for it.
    project.host("git worktree add -q ../other; git config maintenance.auto false");
    let mut model = Model { project, history: format!("seed {seed}\n"), host_commits: Vec::new() };
    // The names of the calls and undos so far, each of which a later undo can go back to.
    let mut targets = Vec::new();
    for _ in 0..rounds {
        let before = model.project.host(STATE);
        let script = format!("{}; {}", command(&mut random), command(&mut random));
        session.call("exec", json!({"command": script}));
        let call = session.last_call();
        model.check(&format!("call {call}: {script}"));
        targets.push(call.to_string());

        // With only housekeeping since, an undo and its redo are exact and meet no conflict.
        if random.below(3) == 0 {
            let after = model.project.host(STATE);
            model.on_host(pick(&mut random, &HOUSEKEEPING));
            let name = model.undo(&format!("--to {call}"));
            assert_eq!(model.project.host(STATE), before, "{}", model.history);
            if let Some(name) = name
                && random.below(2) == 0
            {
                model.on_host(pick(&mut random, &HOUSEKEEPING));
                targets.extend(model.undo(&format!("--to {name}")));
                assert_eq!(model.project.host(STATE), after, "{}", model.history);
            }
        }
        for _ in 0..random.below(3) {
            let in_other = "head=$(git rev-parse HEAD); cd ../other; git reset -q --hard $head; git commit -q --allow-empty -m other";
            let script = if random.below(5) == 0 { in_other.to_owned() } else { command(&mut random) };
            model.on_host(&script);
        }
        if random.below(2) == 0 {
            let back = usize::try_from(random.below(5)).unwrap().min(targets.len() - 1);
            let force = pick(&mut random, &["", " --force", " --force"]);
            targets.extend(model.undo(&format!("--to {}{force}", targets[targets.len() - 1 - back])));
        }
    }
}

#[test]
fn no_undo_breaks_the_repository_or_loses_a_commit_of_the_hosts() {
    interleave(1, 8);
}

mod slow {
    #[test]
    fn no_undo_breaks_the_repository_in_many_more_runs() {
        super::interleave(1, 15);
        for seed in 7..11 {
            super::interleave(seed, 40);
        }
    }
}
