//! Undo in a repository in which the user works too.

use vmtool_tests::{Project, SharedSession, run, shared_vm};

use super::{assert_conflict, undo};

/// Prints the refs, the stashes and the index.
pub const STATE: &str = "git show-ref --head; git symbolic-ref -q HEAD || true; git stash list; git ls-files -s";

/// Makes the workspace a repository with one commit, of the file `f`. `options` are for `git init`.
fn init_repository(project: &Project, options: &str) {
    project.host(&format!("git init -q -b main {options}; echo 1 > f; git add f; git commit -qm first"));
}

/// Borrows a VM whose workspace is a repository with one commit, of the file `f`.
pub fn shared_repository() -> (Project, SharedSession) {
    let (project, session) = shared_vm();
    init_repository(&project, "");
    (project, session)
}

/// Checks that every object that a ref or a reflog needs is there and intact.
#[track_caller]
fn assert_sound(project: &Project) {
    project.host("git fsck --strict; git log --all --reflog -p > /dev/null");
}

#[test]
fn the_users_commit_of_what_a_call_staged_survives_its_undo_and_the_redo_after_a_gc() {
    let (project, mut session) = shared_repository();
    session.sh("echo 2 >> f; git add f");
    project.host("git commit -qm mine");
    let redo = undo(&project, "");
    assert_sound(&project);
    assert_eq!(project.host("git show HEAD:f; cat f"), "1\n2\n1\n");
    project.host("git gc -q; touch -d @1000 .git/index; git status -s");
    undo(&project, &format!("--to {redo}"));
    assert_eq!(project.host("git status -s"), "");
}

#[test]
fn the_users_branches_on_a_calls_commit_survive_its_undo_and_the_redo_after_a_gc() {
    let (project, mut session) = shared_repository();
    project.host("echo 2 >> f; git commit -qam mine; git gc -q");
    session.sh("echo 3 >> f; git commit -qam theirs");
    project.host(
        "git branch keep; git worktree add -q ../other -b other; cd ../other; echo 4 >> f; git commit -qam other",
    );
    let redo = undo(&project, "");
    assert_sound(&project);
    let subjects = "for branch in main keep other; do git log -1 --format=%s $branch; done; git status -s";
    assert_eq!(project.host(subjects), "mine\ntheirs\nother\n");
    project.host("git gc -q; git clone -q . ../clone; git -C ../other fsck");
    undo(&project, &format!("--to {redo}"));
    assert_sound(&project);
    assert_eq!(project.host(subjects), "theirs\ntheirs\nother\n");
}

#[test]
fn the_users_commit_on_the_same_branch_is_a_conflict_and_stays_in_the_reflog() {
    let (project, mut session) = shared_repository();
    project.host("echo 3 >> f; git commit -qam theirs; git gc -q");
    session.sh("echo 5 >> f; git commit -qam again");
    project.host("git commit -q --allow-empty -m later; git gc -q");
    assert_conflict(
        &project,
        "",
        "1 conflict; --force goes ahead anyway:\n  .git/refs/heads/main has been changed since",
    );
    undo(&project, "--force");
    project.host("git gc -q --prune=now");
    assert_sound(&project);
    assert_eq!(project.host("git log -1 --format=%s; git log -g -1 --format=%s"), "theirs\nlater\n");
}

#[test]
fn a_bare_undo_passes_over_a_refreshed_index_and_works_from_a_subfolder() {
    let (project, mut session) = shared_repository();
    project.host("mkdir -p src/deep; echo g > g; git add g; git commit -qm g");
    session.sh("echo 2 >> f");
    project.host("touch -d @1000 g");
    session.sh("git status -s");
    assert!(project.run_vmtool(&format!("diff {}", session.last_call())).stderr.contains("1 change in .git"));
    let in_subfolder = |words: &[&str]| run(project.vmtool(words).current_dir(project.workspace.join("src/deep"))).ok();
    assert!(in_subfolder(&["log"]).contains("\n    changed f\n"));
    assert!(in_subfolder(&["diff"]).ends_with(" 1\n+2\n"));
    in_subfolder(&["undo", "--yes"]);
    assert_eq!(project.host("cat f; git status -s"), "1\n");
    project.run_vmtool("undo --yes --workspace src").refused("no call has been journalled");
}

/// Deletes every object that no ref needs.
const PRUNE: &str = "git reflog expire --expire=now --all; git gc -q --prune=now";

/// Like [`shared_repository`], but with a pack, a multi-pack index, and a second branch called `side`.
fn packed_repository() -> (Project, SharedSession) {
    let (project, session) = shared_repository();
    project.host("git gc -q; git multi-pack-index write; git checkout -qb side; echo side > f; git commit -qam side; git checkout -q main");
    (project, session)
}

#[test]
fn what_a_call_has_pruned_comes_back_after_the_user_has_repacked() {
    let (project, mut session) = packed_repository();
    let before = project.host(STATE);
    session.sh(&format!("git branch -qD side; git commit -q --amend -m other; {PRUNE}; git multi-pack-index write"));
    project.host("git tag mine; git repack -qd; git commit-graph write --reachable --split");
    undo(&project, "");
    assert_sound(&project);
    assert_eq!(project.host(&format!("git tag -d mine > /dev/null; {STATE}")), before);
}

#[test]
fn a_branch_whose_commit_the_user_has_pruned_is_a_conflict_and_is_not_restored() {
    let (project, mut session) = packed_repository();
    session.sh("git branch -qD side; git commit -q --allow-empty -m more");
    project.host(PRUNE);
    assert_conflict(&project, "", ".git/refs/heads/side cannot be put back, as git has since pruned");
    undo(&project, "--force");
    assert_sound(&project);
    assert_eq!(project.host("git branch; git log --format=%s"), "* main\nfirst\n");
}

#[test]
fn a_dropped_stash_comes_back_in_its_place() {
    let (project, mut session) = packed_repository();
    // A stash below the top one is only a line in a reflog.
    project.host("for n in 2 3; do echo $n > f; git stash -q; done");
    session.sh("git stash drop -q stash@{1}");
    project.host("git gc -q; echo 4 > f; git stash -q");
    undo(&project, "");
    assert_eq!(project.host("git show stash@{0}:f stash@{1}:f stash@{2}:f"), "4\n3\n2\n");
}

#[test]
fn objects_and_packs_that_do_not_match_their_hashes_are_removed() {
    let (project, mut session) = packed_repository();
    session.sh("echo new > f; git commit -qam new; git repack -q; chmod -R u+w .git/objects; mkdir -p .git/objects/ab
         cp $(find .git/objects/?? -type f | head -1) .git/objects/ab/$(printf %038d 0)
         echo junk | dd of=$(ls -t .git/objects/pack/*.pack | head -1) bs=1 seek=30 conv=notrunc");
    undo(&project, "");
    assert_sound(&project);
}

const MAKE_NESTED_REPOSITORY: &str = "git init -q made; cd made; git commit -q --allow-empty -m theirs";

#[test]
fn a_repository_that_a_call_made_is_removed_even_after_a_gc() {
    let (project, mut session) = shared_repository();
    session.sh(MAKE_NESTED_REPOSITORY);
    project.host("git -C made gc -q");
    undo(&project, "");
    project.host("test ! -e made");
}

#[test]
fn a_repository_that_a_call_made_stays_once_the_user_has_committed_there() {
    let (project, mut session) = shared_repository();
    session.sh(MAKE_NESTED_REPOSITORY);
    project.host("git -C made commit -q --allow-empty -m mine");
    assert_conflict(&project, "", "has been changed since");
    undo(&project, "--force");
    assert_eq!(project.host("cd made; git fsck; git log --format=%s"), "mine\ntheirs\n");
}

mod slow {
    use super::*;

    fn repository(options: &str) -> Project {
        let project = Project::default();
        project.set_git_user();
        init_repository(&project, options);
        project
    }

    #[test]
    fn other_kinds_of_repository_stay_sound() {
        let shallow =
            "git init -q ../up; for n in 1 2; do git -C ../up commit -q --allow-empty -m $n; done; mv ../up up";
        for (options, preparation, call) in [
            ("--object-format=sha256", "true", "git gc -q"),
            ("", "git update-index --split-index", "git update-index --split-index"),
            ("", shallow, "git fetch -q --depth=1 file://$PWD/up HEAD:fetched; git tag from-up fetched"),
        ] {
            let project = repository(options);
            project.host(preparation);
            project.exec(&[], &format!("set -e; echo 2 >> f; git commit -qam theirs; {call}")).ok();
            project.host("git branch keep; git branch keep-too fetched 2> /dev/null || true; git gc -q");
            undo(&project, "--force");
            assert_sound(&project);
            assert_eq!(project.host("git show main:f keep:f"), "1\n1\n2\n", "{options} {call}");
        }
    }

    #[test]
    fn a_linked_worktree_as_the_workspace_stays_sound() {
        let mut project = repository("");
        project.host("git worktree add -q ../linked");
        project.workspace = project.outside("linked");
        let before = project.host(STATE);
        project.exec(&[], "echo 2 >> f; git commit -qam theirs").ok();
        project.host("git -C ../project merge -q linked; git gc -q; touch -d @1000 .git; git status -s");
        undo(&project, "");
        assert_sound(&project);
        assert_eq!(project.host("git -C ../project show HEAD:f; git -C ../project reset -q --hard HEAD~"), "1\n2\n");
        assert_eq!(project.host(STATE), before);
    }
}
