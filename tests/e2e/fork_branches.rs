//! A fork's commits arrive as branches. The kinds of repositories and hostile git folders have unit tests in the store.

use vmtool_tests::{Project, Session, run};

/// `c FILE` commits a file whose content is its name.
const COMMIT: &str = "c() { echo $1 > $1; git add $1; git commit -qm $1; }";
/// Prints each branch with the subject of its commit, after checking the repository.
const BRANCHES: &str =
    "git fsck --no-dangling; git for-each-ref --format='%(refname:lstrip=2)=%(subject)' refs/heads | xargs";

#[track_caller]
fn assert_branches(project: &Project, folder: &str, expected: &str) {
    assert_eq!(project.host(&format!("cd {folder}; {BRANCHES}")).trim(), expected);
}

/// Returns all that the merge has printed.
#[track_caller]
fn merge(project: &Project) -> String {
    let outcome = project.run_vmtool("fork merge a --yes");
    assert_eq!(outcome.code, Some(0), "{outcome:?}");
    outcome.stdout + &outcome.stderr
}

#[test]
fn commits_arrive_as_branches_while_the_fork_is_running() {
    let project = Project::default();
    project.set_git_user();
    project.host(&format!(
        "{COMMIT}; git init -q -b main; git init -q -b main ../library; (cd ../library; c library)
         git -c protocol.file.allow=always submodule -q add ../library; echo 'nested*' > .git/info/exclude; c old; c base
         git init -q -b main --ref-format=reftable --object-format=sha256 nested; cd nested; c nested"
    ));
    let mut session = project.serve(&["--fork", "a"]);
    a_branch_arrives_with_the_history_that_the_host_has_pruned(&project, &mut session);
    undo_removes_the_branch_and_the_next_merge_brings_it_back(&project);
    a_later_merge_moves_the_branch_and_its_undo_moves_it_back(&project, &mut session);
    without_git_the_files_arrive_and_the_commits_stay(&project, &mut session);
    a_submodule_and_a_moved_repository_get_their_own_branches(&project, &mut session);
}

fn a_branch_arrives_with_the_history_that_the_host_has_pruned(project: &Project, session: &mut Session) {
    session.sh(&format!("{COMMIT}; c one; git tag v1"));
    project.host("git commit -q --amend -m amended; git reflog expire --expire=now --all; git gc -q --prune=now");
    let own_state = "cksum .git/index .git/HEAD .git/packed-refs";
    let before = project.host(own_state);
    assert!(project.run_vmtool("fork merge a --dry-run").ok().contains("fork/a (1 new commit): one"));
    assert_branches(project, ".", "main=amended");

    let printed = merge(project);
    assert!(printed.contains("fork/a") && printed.contains("the tag v1 stays in the fork"), "{printed}");
    assert_eq!(project.host(own_state), before);
    assert_branches(project, ".", "fork/a=one main=amended");
    assert_eq!(project.host("git log --format=%s fork/a; cat one"), "one\nbase\nold\none\n");
}

fn undo_removes_the_branch_and_the_next_merge_brings_it_back(project: &Project) {
    assert!(project.run_vmtool("log").ok().contains("created one; created branch fork/a"));
    project.host("git gc -q");
    project.run_vmtool("undo --yes").ok();
    assert_branches(project, ".", "main=amended");
    merge(project);
    assert_branches(project, ".", "fork/a=one main=amended");
}

fn a_later_merge_moves_the_branch_and_its_undo_moves_it_back(project: &Project, session: &mut Session) {
    session.sh("git commit -q --allow-empty -m empty");
    merge(project);
    assert_branches(project, ".", "fork/a=empty main=amended");
    project.run_vmtool("undo --yes").ok();
    assert_branches(project, ".", "fork/a=one main=amended");
}

fn without_git_the_files_arrive_and_the_commits_stay(project: &Project, session: &mut Session) {
    session.sh(&format!("{COMMIT}; c two"));
    let outcome = run(project.vmtool(&["fork", "merge", "a", "--yes"]).env("PATH", "/nowhere"));
    let printed = format!("{}{}", outcome.stdout, outcome.stderr);
    assert!(printed.contains("commits stay in the fork: git is not installed"), "{outcome:?}");
    assert_eq!(project.read("two"), "two\n");
    assert_branches(project, ".", "fork/a=one main=amended");
}

fn a_submodule_and_a_moved_repository_get_their_own_branches(project: &Project, session: &mut Session) {
    session.sh(&format!("{COMMIT}; (cd library; c inner); mv nested nested-moved; cd nested-moved; c deep"));
    merge(project);
    assert_branches(project, ".", "fork/a=two main=amended");
    assert_branches(project, "library", "fork/a=inner main=library");
    assert_branches(project, "nested-moved", "fork/a=deep main=nested");
    project.run_vmtool("undo --yes").ok();
    assert_branches(project, "library", "main=library");
    assert_branches(project, "nested", "main=nested");
}

#[test]
fn a_linked_worktrees_commits_arrive_in_its_repository_and_undo_removes_them() {
    let project = Project::default();
    project.set_git_user();
    project.host(&format!(
        "{COMMIT}; here=$PWD; git init -q -b main ../repository; cd ../repository; c base; git worktree add -q $here -b work"
    ));
    project.exec(&["--fork", "a"], &format!("{COMMIT}; c one")).ok();
    assert_branches(&project, ".", "main=base work=base");
    merge(&project);
    assert_branches(&project, ".", "fork/a=one main=base work=base");
    assert_eq!(project.host("git status -s"), "?? one\n");
    project.run_vmtool("undo --yes").ok();
    assert_branches(&project, ".", "main=base work=base");
    assert_eq!(project.host("git status -s"), "");
}
