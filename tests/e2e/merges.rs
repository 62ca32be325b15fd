//! `vmtool fork diff` and `fork merge`, after real commands in a guest. The rules themselves are tested without a VM, in
//! the store's own tests.

use serde_json::{Value, json};
use vmtool_tests::{Project, Terminal, run};

/// Returns a project in which the files that `setup` makes are committed.
fn repository(setup: &str) -> Project {
    let project = Project::default();
    project.set_git_user();
    project.host(&format!("{setup}; git init -qb main; git add .; git commit -qm first"));
    project
}

fn json_of(project: &Project, arguments: &str) -> Value {
    serde_json::from_str(&project.run_vmtool(arguments).stdout).unwrap()
}

#[test]
fn a_fork_is_reviewed_merged_and_undone_while_its_session_goes_on() {
    let project = repository("seq 9 >f; seq 3 >g; mkdir src; echo x >src/x; echo old >.envrc");
    let mut fork = project.serve(&["--fork", "try"]);
    fork.allowed("sed -i s/1/one/ f; sed -i s/2/two/ g; git mv src lib; git commit -qam 'Work in the fork'");
    project.host("sed -i s/9/nine/ f; sed -i s/2/zwei/ g");

    the_diff_shows_files_and_branches(&project);
    a_conflict_changes_nothing(&project);
    the_other_paths_can_be_merged_by_name(&project);
    fork.allowed("sed -i s/two/zwei/ g");
    a_whole_merge_brings_the_branch_and_can_be_undone(&project);
    fork.allowed("sed -i s/5/five/ f; echo y >lib/y; echo new >.envrc");
    a_later_merge_asks_and_holds_a_guarded_file(&project);
    assert_eq!(fork.sh("cat lib/x lib/y"), "x\ny\n");
    the_held_file_is_shown_and_accepted(&project);
}

fn the_diff_shows_files_and_branches(project: &Project) {
    let stat = project.run_vmtool("fork diff try --stat").ok();
    let expected = "changed f | +1 -1\nchanged g | +1 -1\nrenamed src/ -> lib/ | folder\n\
        branch fork/try (1 new commit): Work in the fork\n3 files, +2 -2\n";
    assert_eq!(stat, expected);
    let patch = run(project.vmtool(&["fork", "diff", "try", "../g"]).current_dir(project.workspace.join("src"))).ok();
    assert_eq!(patch, "diff --git a/g b/g\n--- a/g\n+++ b/g\n@@ -1,3 +1,3 @@\n 1\n-2\n+two\n 3\n");
    assert_eq!(json_of(project, "fork diff try --json")["files"][1]["outcome"], "conflict");
    project.run_vmtool("fork diff try typo").refused("there is no change at typo");
    project.run_vmtool("fork diff try ..").refused("outside the workspace");
}

fn a_conflict_changes_nothing(project: &Project) {
    let state = || project.host("git for-each-ref; ls -A; cat f g");
    let before = state();
    let merged = project.run_vmtool("fork merge try --yes");
    assert!(
        merged.code == Some(1) && merged.stderr.contains("g: both sides have changed the same lines"),
        "{merged:?}"
    );
    assert_eq!(state(), before);
}

fn the_other_paths_can_be_merged_by_name(project: &Project) {
    project.run_vmtool("fork merge try f").refused("--yes");
    assert!(project.run_vmtool("fork merge try f --dry-run").ok().contains("changed f (combined with your changes)"));
    assert!(project.read("f").starts_with('1'));
    project.run_vmtool("fork merge try f --yes").ok();
    assert_eq!(project.host("xargs <f; ls; git branch"), "one 2 3 4 5 6 7 8 nine\nf\ng\nsrc\n* main\n");
}

fn a_whole_merge_brings_the_branch_and_can_be_undone(project: &Project) {
    let state = || project.host("git fsck 2>&1 >/dev/null; git branch; git diff --cached --stat; ls");
    let report = json_of(project, "fork merge try --yes --json");
    assert_eq!((&report["done"], &report["branches"][0]["name"]), (&json!(true), &json!("fork/try")), "{report}");
    assert_eq!(state(), "  fork/try\n* main\nf\ng\nlib\n");
    assert!(project.run_vmtool("log").ok().contains("merge"));

    project.run_vmtool("undo --yes").ok();
    assert_eq!(state(), "* main\nf\ng\nsrc\n");
    project.run_vmtool("fork merge try --yes").ok();
    assert_eq!(state(), "  fork/try\n* main\nf\ng\nlib\n");
    assert_eq!(project.run_vmtool("fork merge try").ok(), "There is nothing to merge.\n");
}

fn a_later_merge_asks_and_holds_a_guarded_file(project: &Project) {
    let terminal = Terminal::open(project);
    terminal.enter("vmtool fork merge try");
    terminal.wait_for("Merge it? [y/N]");
    assert!(terminal.screen().contains(".envrc: rule agent-file"), "{}", terminal.screen());
    terminal.enter("y");
    terminal.assert_exit_code(0);
    assert_eq!(project.host("xargs <f; cat lib/y .envrc"), "one 2 3 4 five 6 7 8 nine\ny\nold\n");
}

fn the_held_file_is_shown_and_accepted(project: &Project) {
    assert_eq!(project.run_vmtool("held list").ok(), "changed .envrc\n");
    assert!(project.run_vmtool("log").ok().contains("held by"));
    assert!(project.run_vmtool("held diff").ok().ends_with("-old\n+new\n"));
    project.run_vmtool("held accept").refused("--yes");
    project.run_vmtool("held drop").refused("--yes");
    project.run_vmtool("held accept .envrc --yes").ok();
    assert_eq!(project.read(".envrc"), "new\n");
    assert_eq!(json_of(project, "held list --json")["files"], json!([]));
}

#[test]
fn what_git_puts_back_in_a_fork_does_not_revert_the_users_later_work() {
    let project = repository("for f in checked-out stashed reset stale removed; do seq 5 >$f; done");
    let mut fork = project.serve(&["--fork", "try"]);
    fork.allowed("cp stale /tmp/read-earlier; git commit -q --allow-empty -m mine");
    project.host("for f in checked-out stashed reset stale; do echo user >>$f; done; echo mine >untracked");
    project.host("git rm -q removed; git commit -qm second reset removed");
    fork.allowed("git checkout -q checked-out; git stash -q -- stashed; git reset -q --hard; git clean -qf");
    fork.allowed("sed s/1/one/ /tmp/read-earlier >stale; sed -i s/2/two/ reset");

    let merged = project.run_vmtool("fork merge try --yes");
    for kept in ["checked-out", "removed", "stashed", "untracked"] {
        assert!(merged.code == Some(0) && merged.stderr.contains(&format!("\n  {kept}: the fork has")), "{merged:?}");
    }
    let expected = "checked-out 1 2 3 4 5 user\nreset 1 two 3 4 5 user\nstale one 2 3 4 5 user\n\
        stashed 1 2 3 4 5 user\nuntracked mine\n";
    assert_eq!(project.host("for f in *; do echo $f $(cat $f); done"), expected);
}

#[test]
fn four_forks_of_a_linked_worktree_are_merged_at_once() {
    let mut project = repository("seq 9 >f");
    project.host("git worktree add -q ../linked");
    project.workspace = project.outside("linked");
    let names = ["2", "4", "6", "8"].map(|line| format!("line{line}"));
    let at_once = |work: &(dyn Fn(&str) + Sync)| {
        std::thread::scope(|scope| names.iter().for_each(|name| drop(scope.spawn(|| work(name)))));
    };
    at_once(&|name| {
        project.exec(&["--fork", name], &format!("sed -i s/{}/{name}/ f; git commit -qam {name}", &name[4..])).ok();
    });
    at_once(&|name| drop(project.run_vmtool(&format!("fork merge {name} --yes")).ok()));
    assert_eq!(project.host("xargs <f"), "1 line2 3 line4 5 line6 7 line8 9\n");
    let branches = || project.host("git fsck --no-dangling; git branch --list 'fork/*' | wc -l; grep -c line f");
    assert_eq!(branches(), "4\n4\n");
    project.run_vmtool("undo --yes").ok();
    assert_eq!(branches(), "3\n3\n");
}
