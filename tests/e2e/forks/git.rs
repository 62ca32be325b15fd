//! A fork's repository stays sound whatever the user does to their own.

use vmtool_tests::{Project, Session};

use super::{EXACT_TREE, IN_FORK, repository};

const PRUNE: &str = "git reflog expire --expire=now --all; git gc -q --prune=now";
/// What the user does, in order. The later steps drop commits that the earlier ones, and the fork, have built on.
const HOST_STEPS: [&str; 4] = [
    "echo $RANDOM >> src/a; git commit -qm host src/a",
    "git checkout -qb side-$RANDOM; git rm -qr --ignore-unmatch src/deep; git commit -q --allow-empty -m side",
    "git commit -q --amend --allow-empty -m amended; PRUNE",
    "git checkout -q --orphan new-$RANDOM; git commit -qm unrelated; git branch -qD $(git branch | grep -v '^[*+]'); PRUNE",
];
const HISTORY: &str = "git fsck --strict --no-dangling; git status -s > /dev/null; git log --format='%H %s' --stat";

fn follows_the_host_until_its_first_commit(project: &Project, session: &mut Session) {
    for step in HOST_STEPS {
        session.sh(HISTORY);
        project.host(&step.replace("PRUNE", PRUNE));
        let look = format!("{HISTORY}; git status -s");
        assert_eq!(session.sh(&look), project.host(&look), "after {step}");
    }
}

fn is_its_own_after_its_first_commit(project: &Project, session: &mut Session) {
    let history = session.sh(&format!("echo fork > new; git add new; git commit -qm fork; {HISTORY}"));
    assert!(!project.host("git log --all --format=%s").contains("fork"));
    for step in HOST_STEPS {
        project.host(&step.replace("PRUNE", PRUNE));
        assert_eq!(session.sh(HISTORY), history, "after {step}");
    }
    let on_host = project.host(HISTORY);
    assert_eq!(session.sh(&format!("{PRUNE}; {HISTORY}")), history);
    assert_eq!(project.host(HISTORY), on_host);
}

#[test]
fn commits_checkouts_and_pruning_on_the_host_never_break_a_forks_repository() {
    let project = repository();
    let mut session = project.serve(IN_FORK);
    follows_the_host_until_its_first_commit(&project, &mut session);
    is_its_own_after_its_first_commit(&project, &mut session);
}

fn linked_worktree() -> Project {
    let mut project = repository();
    project.host("git worktree add -q ../linked");
    project.workspace = project.outside("linked");
    project
}

#[test]
fn a_linked_worktrees_repository_is_forked_with_it() {
    let project = linked_worktree();
    let both_folders = format!("{EXACT_TREE}; cd ../project; {EXACT_TREE}");
    let before = project.host(&both_folders);
    let mut session = project.serve(IN_FORK);
    session.allowed("echo fork >> top; git commit -qam second; git branch extra");
    assert_eq!(session.sh("git fsck --strict; git status -s; git log --format=%s extra"), "second\nfirst\n");
    project.run_vmtool("fork new b --from a").ok();
    project.run_vmtool("undo --fork a --yes").ok();
    assert_eq!(session.sh("git fsck --strict --no-dangling; git status -s; git log --all --format=%s"), "first\n");
    assert_eq!(project.host(&both_folders), before);
    assert_eq!(project.exec(&["--fork", "b"], "git status -s; git log --format=%s").ok(), "second\nfirst\n");
}

mod slow {
    use super::*;

    #[test]
    fn the_host_never_breaks_the_repository_of_a_linked_worktrees_fork() {
        let project = linked_worktree();
        let mut session = project.serve(IN_FORK);
        follows_the_host_until_its_first_commit(&project, &mut session);
        is_its_own_after_its_first_commit(&project, &mut session);
    }

    #[test]
    fn a_repository_survives_pruning_while_no_vm_runs_and_with_the_state_on_another_file_system() {
        let project = repository();
        project.host("mkdir -p ~/.local/state; git gc -q");
        let script = format!(
            "mount -t tmpfs state ~/.local/state; $0 exec --fork a -- git commit -qam fork
             git commit -q --amend -m amended; {PRUNE}
             $0 exec --fork a -- sh -ec 'git fsck --strict; git status -s; git log --format=%s'"
        );
        assert_eq!(vmtool_tests::run(&mut project.in_namespace(&script)).ok(), "fork\nfirst\n");
    }

    #[test]
    fn a_subfolder_of_a_checkout_can_be_forked() {
        let mut project = repository();
        let before = project.host(EXACT_TREE);
        project.workspace.push("src");
        assert_eq!(project.exec(IN_FORK, "echo fork >> a; git status -s .").ok(), " M a\n");
        assert_eq!(project.host(&format!("cd ..; {EXACT_TREE}")), before);
    }
}
