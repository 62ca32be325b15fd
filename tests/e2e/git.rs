//! Git in the guest, wherever the repository lies.

use serde_json::json;
use vmtool_tests::Project;

/// A repository at `../main`, with the workspace moved to `workspace` once `script` has run there.
fn repository(script: &str, workspace: &str) -> Project {
    let mut project = Project::default();
    project.host(&format!(
        "git config --global user.name One; git config --global user.email one@example.test
        git init -q -b main ../main; cd ../main; mkdir -p app/src lib; echo a | tee top app/src/a > lib/b
        git add .; git commit -qm first\n{script}"
    ));
    project.workspace = project.outside(workspace);
    project
}

#[test]
fn neither_side_rehashes_the_others_index_and_nothing_is_left_in_the_project() {
    let project = repository("touch -d '-1 hour' top app/src/a lib/b; git status -s", "main");
    let index = "stat -c '%i %y' .git/index";
    let before = project.host(index);
    let mut session = project.serve(&[]);
    // Plumbing does not refresh: it lists each file whose recorded stat differs.
    assert_eq!(session.sh("git diff-files --name-only; git status --porcelain; test $(stat -c %u .) = $(id -u)"), "");
    assert_eq!(project.host(index), before);
    session.sh("echo b > new; touch -d '-1 hour' new; git add new; git commit -qm second");
    assert_eq!(project.host("git diff-files --name-only; git status --porcelain"), "");

    project.host(
        "git checkout -qb other; git mv app moved; mkdir app; echo other > app/src; git add .; git commit -qm swapped",
    );
    for (branch, listing) in [("other", "app/src\n"), ("main", "app/src/a\n"), ("other", "app/src\n")] {
        project.host(&format!("git checkout -q {branch}"));
        assert_eq!(session.sh("git status --porcelain; find app -type f"), listing);
    }
    let staging = "git init -q r; cd r; for i in $(seq 100); do echo $i > f$i; git add -A; done; git fsck 2> /dev/null; git ls-files | wc -l";
    assert_eq!(session.sh(staging), "100\n");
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
    assert_eq!(session.sh("echo b > src/a; git log -1 --format=%s; git status -s ."), "first\n M src/a\n?? x.txt\n");
    assert_eq!(session.sh("git status -s -uno; ls ../lib; pwd"), " M src/a\nb\n/workspace\n");
    assert!(
        session.sh("! git commit -qam second 2>&1; ! touch ../top 2>&1").matches("Read-only file system").count() == 2
    );
    assert_eq!(session.text("grep", json!({"pattern": "needle"})), "x.txt:1: needle");

    project.host("cd ..; echo c > lib/added; git add lib/added; git commit -qm third");
    assert_eq!(session.sh("git status -s -uno"), " M src/a\n");
}

#[test]
fn a_pointer_is_followed_only_if_the_repository_points_back_or_the_user_shares_it() {
    let project = repository("git worktree add -q ../linked", "project");
    let git = project.outside("main/.git");
    let look = format!("ls {}/HEAD 2> /dev/null || echo unseen", git.display());
    for pointer in ["ln -s ../main/.git .git", "cp ../linked/.git .git", "echo 'gitdir: ../main/.git' > .git"] {
        project.host(&format!("rm -f .git; {pointer}"));
        let outcome = project.exec(&[], &look);
        assert!(
            outcome.stdout == "unseen\n" && outcome.stderr.contains("does not point back"),
            "{pointer}: {outcome:?}"
        );
    }
    assert_eq!(project.exec(&["--mount", &format!("{}:rw", git.display())], "git log -1 --format=%s").ok(), "first\n");
}
