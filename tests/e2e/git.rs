//! Git in the guest, wherever the repository lies.

use serde_json::json;
use vmtool_tests::{Project, Session, shared_vm};

/// Makes a repository with one commit in the current folder.
const MAKE_REPOSITORY: &str =
    "git init -q -b main; mkdir -p app/src lib; echo a | tee top app/src/a > lib/b; git add .; git commit -qm first";

/// Returns a project with a repository at `../main`. `script` runs there, and then `../WORKSPACE` becomes the workspace.
fn repository(script: &str, workspace: &str) -> Project {
    let mut project = Project::default();
    project.set_git_user();
    project.host(&format!("mkdir ../main; cd ../main; {MAKE_REPOSITORY}\n{script}"));
    project.workspace = project.outside(workspace);
    project
}

#[test]
fn neither_side_rehashes_the_others_index_and_nothing_is_left_in_the_project() {
    let (project, mut session) = shared_vm();
    project.host(&format!("{MAKE_REPOSITORY}; touch -d '-1 hour' top app/src/a lib/b; git status -s"));
    let index = "stat -c '%i %y' .git/index";
    let before = project.host(index);
    // `diff-files` does not refresh the index, so it lists each file whose recorded stat differs.
    assert_eq!(session.sh("git diff-files --name-only; git status --porcelain; test $(stat -c %u .) = $(id -u)"), "");
    assert_eq!(project.host(index), before);
    session.sh("echo b > new; touch -d '-1 hour' new; git add new; git commit -qm second");
    assert_eq!(project.host("git diff-files --name-only; git status --porcelain"), "");
}

#[test]
fn the_guest_follows_a_checkout_that_swaps_a_folder_for_a_file() {
    let (project, mut session) = shared_vm();
    project.host(MAKE_REPOSITORY);
    project.host(
        "git checkout -qb other; git mv app moved; mkdir app; echo other > app/src; git add .; git commit -qm swapped",
    );
    for (branch, listing) in [("main", "app/src/a\n"), ("other", "app/src\n"), ("main", "app/src/a\n")] {
        project.host(&format!("git checkout -q {branch}"));
        assert_eq!(session.sh("git status --porcelain; find app -type f"), listing);
    }
}

/// Stages `count` files one at a time, so that the guest replaces the index again and again.
fn stage_one_by_one(count: u32) {
    let (_project, mut session) = shared_vm();
    let script = format!(
        "git init -q r; cd r; for i in $(seq {count}); do echo $i > f$i; git add -A; done; git fsck 2> /dev/null; git ls-files | wc -l"
    );
    assert_eq!(session.sh(&script), format!("{count}\n"));
}

#[test]
fn repeated_staging_loses_no_file() {
    stage_one_by_one(10);
}

#[test]
fn a_linked_worktree_can_commit_and_sees_no_other_checkout() {
    let project = repository("git worktree add -q ../linked", "linked");
    let script = format!(
        "echo b > top; git commit -qam second; git log -1 --format=%s; ls -A {}",
        project.outside("main").display()
    );
    assert_eq!(project.exec(&[], &script).ok(), "second\n.git\n");
    assert_eq!(project.host("git -C ../main log -1 --format=%s linked; git status -s"), "second\n");
}

#[test]
fn a_submodule_can_commit() {
    let project = repository(
        "git clone -q . ../origin; git -c protocol.file.allow=always submodule -q add ../origin sub",
        "main/sub",
    );
    assert_eq!(
        project.exec(&[], "pwd; cd app; echo b > src/a; git status -s; git add src/a; git commit -qm second").ok(),
        "/workspace\n M src/a\n"
    );
    assert_eq!(project.host("git log -1 --format=%s; git status -s"), "second\n");
}

#[test]
fn from_a_subfolder_the_repository_is_read_only_and_whole_but_for_untracked_files() {
    let project = repository(
        "echo secret > lib/untracked; echo '*.log' > .gitignore; echo needle | tee app/x.log > app/x.txt",
        "main/app",
    );
    let mut session = project.serve(&[]);
    only_tracked_files_are_seen_above_the_workspace(&mut session);
    nothing_above_the_workspace_can_be_changed(&mut session);
    searches_honour_the_ignore_file_above_the_workspace(&mut session);
    a_file_that_the_host_commits_later_is_seen(&project, &mut session);
}

fn only_tracked_files_are_seen_above_the_workspace(session: &mut Session) {
    assert_eq!(session.sh("echo b > src/a; git log -1 --format=%s; git status -s ."), "first\n M src/a\n?? x.txt\n");
    assert_eq!(session.sh("git status -s -uno; ls ../lib; pwd"), " M src/a\nb\n/workspace\n");
}

fn nothing_above_the_workspace_can_be_changed(session: &mut Session) {
    let errors = session.sh("! git commit -qam second 2>&1; ! touch ../top 2>&1");
    assert_eq!(errors.matches("Read-only file system").count(), 2, "{errors}");
}

fn searches_honour_the_ignore_file_above_the_workspace(session: &mut Session) {
    assert_eq!(session.text("grep", json!({"pattern": "needle"})), "x.txt:1: needle");
}

fn a_file_that_the_host_commits_later_is_seen(project: &Project, session: &mut Session) {
    project.host("cd ..; echo c > lib/added; git add lib/added; git commit -qm third");
    assert_eq!(session.sh("git status -s -uno"), " M src/a\n");
}

/// `make_pointer` makes a `.git` that leads to a repository which does not point back. The guest must not see that.
fn assert_pointer_is_not_followed(make_pointer: &str) {
    let project = repository("git worktree add -q ../linked", "project");
    project.host(make_pointer);
    let look = format!("ls {}/HEAD 2> /dev/null || echo unseen", project.outside("main/.git").display());
    let outcome = project.exec(&[], &look);
    assert!(outcome.stdout == "unseen\n" && outcome.stderr.contains("does not point back"), "{outcome:?}");
}

#[test]
fn the_copied_pointer_of_another_worktree_is_not_followed() {
    assert_pointer_is_not_followed("cp ../linked/.git .git");
}

#[test]
fn a_pointer_is_followed_if_the_user_shares_the_repository() {
    let project = repository("", "project");
    project.host("echo 'gitdir: ../main/.git' > .git");
    let mount = format!("{}:rw", project.outside("main/.git").display());
    assert_eq!(project.exec(&["--mount", &mount], "git log -1 --format=%s").ok(), "first\n");
}

mod slow {
    use super::*;

    #[test]
    fn long_repeated_staging_loses_no_file() {
        stage_one_by_one(100);
    }

    #[test]
    fn a_symlink_to_another_repository_is_not_followed() {
        assert_pointer_is_not_followed("ln -s ../main/.git .git");
    }

    #[test]
    fn a_relative_pointer_to_another_repository_is_not_followed() {
        assert_pointer_is_not_followed("echo 'gitdir: ../main/.git' > .git");
    }
}
