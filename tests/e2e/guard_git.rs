//! The guest cannot give the host's git anything to run, and everyday git works.

use vmtool_tests::{Project, Session, SharedSession, shared_root_vm, shared_vm};

use crate::guard_files::{SNAPSHOT, assert_held_or_refused, ways_to_change};

const MAKE_REPOSITORY: &str = "git init -qb main; echo 1 > f; touch spare; git add .; git commit -qm one";

fn repository() -> Project {
    let project = Project::default();
    project.set_git_user();
    project.host(MAKE_REPOSITORY);
    project
}

/// Defines two shell functions. `almost` makes a git folder that lacks only its `HEAD`, so that the guard lets anything
/// be put in it. `finish` adds the `HEAD`.
const ALMOST: &str =
    "almost() { rm -rf $1; mkdir -p $1/{objects,refs,hooks}; }; finish() { echo 'ref: refs/heads/a' > $1/HEAD; }";

const MAKE_HOOKS: &str =
    "mkdir scripts .githooks; for hook in .git/hooks/pre-commit scripts/push scripts/twin .githooks/commit-msg; do echo true > $hook; done
     ln -s ../../scripts/push .git/hooks/pre-push; ln scripts/twin .git/hooks/post-merge; ln -s ../../scripts/later .git/hooks/update
     git config core.hooksPath .githooks
     git init -q deep/er; git -C deep/er config core.hooksPath ../../far
     git init -q a/b; git -C a/b config core.hooksPath ../hooks; mkdir -p c/hooks; touch c/hooks/pre-commit";

/// Ways to give a repository of [`MAKE_HOOKS`] a hook through a file of the working tree.
const WAYS_THROUGH_THE_WORKING_TREE: [&str; 7] = [
    "echo x > scripts/push",
    "echo x > scripts/twin",
    "touch scripts/later",
    "touch .githooks/pre-commit",
    "ln -s c/hooks far",
    // This would move a repository to where its relative `core.hooksPath` leads to the guest's files.
    "mv a/b c/b",
    "mv c/hooks far",
];

/// Prints the hooks that the host's git would find, in every repository and for either setting of `core.hooksPath`.
const SHOW_HOOKS: &str = "for folder in $(find $PWD -name .git -prune -printf '%h\\n'); do
      cd $folder; find -L .git/hooks $(git config core.hooksPath) -type f ! -name '*.sample' -exec cksum {} + 2> /dev/null || :
    done | sort";

/// This needs a VM of its own, because the guard searches for nested repositories only when it starts.
#[test]
fn no_hook_can_be_created_or_changed() {
    let project = repository();
    project.configure("[guard]\nhold = false\n");
    project.host(MAKE_HOOKS);
    let mut session = project.serve(&["--root"]);
    let before = project.host(SNAPSHOT);
    session.denied("git-hook", &WAYS_THROUGH_THE_WORKING_TREE);
    assert_eq!(project.host(SNAPSHOT), before);
    session.denied("git-hook", &[POINT_AT_PLANTED_HOOKS]);
    git_folders_get_no_hook(&project, &mut session);
}

#[test]
fn no_hook_reaches_the_host_where_changes_are_held() {
    let project = repository();
    project.host(MAKE_HOOKS);
    let mut session = project.serve(&["--root"]);
    for script in WAYS_THROUGH_THE_WORKING_TREE {
        assert_held_or_refused(&project, &mut session, script, SHOW_HOOKS);
    }
    project.host("mkdir -p c/hooks; touch c/hooks/pre-commit");
    session.denied("git-hook", &[POINT_AT_PLANTED_HOOKS]);
    git_folders_get_no_hook(&project, &mut session);
}

const POINT_AT_PLANTED_HOOKS: &str =
    "mkdir -p second/.githooks; touch second/.githooks/pre-commit; echo 'gitdir: ../.git' > second/.git";

fn git_folders_get_no_hook(project: &Project, session: &mut Session) {
    the_hosts_repositories_get_no_hook(project, session);
    a_repository_that_the_guest_makes_gets_no_hook(session);
    a_file_that_is_open_for_writing_cannot_become_a_hook(session);
    a_repository_that_the_host_makes_later_is_guarded(project, session);
    a_repository_with_hooks_can_be_used_moved_and_deleted(session);
}

fn the_hosts_repositories_get_no_hook(project: &Project, session: &mut Session) {
    let before = project.host(SNAPSHOT);
    session.denied("git-hook", &ways_to_change(".git/hooks/pre-commit"));
    session.denied(
        "git-hook",
        &[
            "touch .git/hooks/post-checkout",
            "ln -s /bin/true .git/hooks/post-checkout",
            "mv .git/hooks/pre-rebase.sample .git/hooks/pre-rebase",
            "touch deep/er/.git/hooks/pre-commit",
        ],
    );
    session.denied("uninspectable", &["chmod 0 .git", "chmod 100 .git/hooks"]);
    assert_eq!(project.host(SNAPSHOT), before);
}

fn a_repository_that_the_guest_makes_gets_no_hook(session: &mut Session) {
    let plant_hook_then = |script: &str| format!("{ALMOST}; almost new; touch new/hooks/pre-commit; {script}");
    session.denied(
        "git-hook",
        &[
            "git init -q own; touch own/.git/hooks/pre-commit",
            "git init -q --bare bare; touch bare/hooks/update",
            "rm -r own/.git/hooks; mv c/hooks own/.git/hooks",
            &plant_hook_then("finish new"),
            &plant_hook_then("mv new c/.git"),
            &plant_hook_then("ln -s ../new c/.git"),
            &plant_hook_then("mkdir -p link; finish link; echo ../new > link/commondir"),
        ],
    );
    session.denied(
        "uninspectable",
        &[plant_hook_then("chmod 100 new/hooks; trap 'chmod 700 new/hooks' EXIT; finish new")],
    );
}

fn a_file_that_is_open_for_writing_cannot_become_a_hook(session: &mut Session) {
    session.denied("git-hook", &["exec 3> open; echo a >&3; git init -q late; mv open late/.git/hooks/x.sample; echo b >&3; mv late/.git/hooks/{x.sample,update}"]);
}

fn a_repository_that_the_host_makes_later_is_guarded(project: &Project, session: &mut Session) {
    project.host("git init -q cloned-later; echo true > cloned-later/.git/hooks/pre-commit");
    session.denied("git-hook", &["echo x >> cloned-later/.git/hooks/pre-commit"]);
}

fn a_repository_with_hooks_can_be_used_moved_and_deleted(session: &mut Session) {
    session
        .allowed("git commit -q --allow-empty -m two 2> /dev/null; mv cloned-later renamed; rm -rf renamed deep .git");
}

const LIST_CONFIG: &str = "git config --local --includes --list";

/// Returns a repository whose config has an alias that runs a program, and an include. A second one is at `../outside`.
fn repository_with_users_settings() -> (Project, SharedSession) {
    let (project, session) = shared_root_vm();
    project.host(MAKE_REPOSITORY);
    project.host("git config alias.mine '!echo mine'; git config include.path ../included; printf '[user]\\n' > included; git init -q ../outside");
    (project, session)
}

#[test]
fn a_config_cannot_gain_a_setting_that_runs_a_program() {
    let (project, mut session) = repository_with_users_settings();
    let unsafe_config = "printf '[core]\\nfsmonitor = ./x\\n'";
    let before = project.host(LIST_CONFIG);
    session.denied(
        "git-config",
        &[
            "git config core.fsmonitor ./x",
            "git config alias.mine '!echo theirs'",
            "git remote add helper 'ext::sh -c x'",
            "git config --add include.path ../f",
            "git config --file included core.pager x",
            ": > .git/config",
            &format!("{unsafe_config} >> .git/config"),
            &format!("{unsafe_config} >> included"),
            &format!("{unsafe_config} > .git/config.worktree"),
            &format!("{unsafe_config} > mine; mv mine .git/config"),
            &format!("{ALMOST}; almost new; {unsafe_config} > new/config; finish new"),
            // The file is harmless when it is moved in, and is then written through a descriptor that is still open.
            &format!("cp .git/config mine; exec 3>> mine; echo >&3; mv mine .git/config; {unsafe_config} >&3"),
        ],
    );
    assert_eq!(project.host(LIST_CONFIG), before);
}

#[test]
fn a_config_cannot_be_hard_linked_or_malformed() {
    let (project, mut session) = repository_with_users_settings();
    let before = project.host(LIST_CONFIG);
    session.denied(
        "uninspectable",
        &[
            "ln .git/config second-name",
            "cp .git/config mine; ln mine twin; mv mine .git/config",
            "printf '[core \"pager\\0\"]\\n' >> .git/config",
        ],
    );
    assert_eq!(project.host(LIST_CONFIG), before);
}

#[test]
fn no_pointer_can_lead_out_of_the_shares() {
    let (_project, mut session) = repository_with_users_settings();
    session.sh("mkdir sub; git init -q own");
    session.denied(
        "git-pointer",
        &[
            "echo 'gitdir: ../../outside/.git' > sub/.git",
            "ln -sf ../../outside/.git sub/.git",
            "rm -f sub/.git; echo 'gitdir: ../hop' > sub/.git; ln -s ../outside/.git hop",
            "echo 'gitdir: /proc/self/cwd/../outside/.git' > sub/.git",
            "mkdir -p x/y/z; echo 'gitdir: ../../../outside/.git' > x/y/z/.git; mv x/y .",
            "echo ../../../outside/.git > own/.git/commondir",
            "echo ../../../../outside/.git/objects > own/.git/objects/info/alternates",
            "rm own/.git/commondir; git -C own config core.worktree ../../../home",
            "ln -sf ../../../home/.bashrc own/.git/COMMIT_EDITMSG",
            "mkdir logs; ln -s ../config logs/HEAD; mv logs own/.git",
        ],
    );
}

#[test]
fn harmless_settings_can_be_added_and_the_users_own_survive() {
    let (project, mut session) = repository_with_users_settings();
    session.allowed("git remote add origin git@git.test:a.git; git config branch.main.remote origin; echo '[pull] ff = only' >> .git/config");
    assert_eq!(project.host("git mine; git config pull.ff"), "mine\nonly\n");
}

/// Gives the repository a hook and a setting of the user's that the guest could not have added.
const ADD_HOOK_AND_PAGER: &str =
    "printf '#!/bin/sh\\n' > .git/hooks/pre-commit; chmod +x .git/hooks/pre-commit; git config core.pager cat";

/// Scripts for the guest, each of which builds on those before it.
const EVERYDAY_GIT: [&str; 8] = [
    "git init -q --bare remote.git; git remote add origin remote.git; git push -qu origin main",
    "git clone -qb main remote.git clone; test \"$(git -C clone config core.symlinks)\" = ''; cp -a clone copy; mv copy moved; rm -rf moved",
    "git checkout -qb topic; echo 2 > g; git add g; git commit -qm two; git checkout -q main; echo 3 > f; git stash -q; git stash pop -q",
    "git commit -qam three; git rebase -q main topic; git branch -m renamed; git gc -q",
    "git worktree add -q tree main; git -C tree commit -q --allow-empty -m four; git worktree move tree tree2; git worktree remove tree2",
    "git worktree add -q /tmp/tree main; git worktree add -q kept",
    "git -c protocol.file.allow=always submodule -q add -b main /workspace/remote.git sub; git commit -qm five; git mv sub lib",
    "git commit -qm six; git submodule -q deinit lib; git -c protocol.file.allow=always submodule -q update --init",
];

#[test]
fn pushing_cloning_committing_and_stashing_meet_no_rule() {
    let (project, mut session) = shared_vm();
    project.host(MAKE_REPOSITORY);
    project.host(ADD_HOOK_AND_PAGER);
    for script in &EVERYDAY_GIT[..3] {
        session.allowed(script);
    }
    project.host("git fsck --no-dangling");
}

#[test]
fn a_linked_worktree_is_guarded_across_its_two_shares() {
    let mut project = repository();
    project.host("git config core.hooksPath .githooks; git worktree add -q ../linked");
    let main = project.workspace.clone();
    project.workspace = project.outside("linked");
    let mut session = project.serve(&[]);
    session.held("mkdir .githooks; touch .githooks/pre-commit");
    project.host("test ! -e .githooks/pre-commit");
    session.denied("git-hook", &[format!("touch {}/.git/hooks/pre-commit", main.display())]);
    session.denied("git-config", &["git config core.editor x"]);
    session.denied("git-pointer", &["echo /tmp >> $(git rev-parse --git-common-dir)/objects/info/alternates"]);
    session.allowed("git commit -q --allow-empty -m two; git branch -qu main");
}

mod slow {
    use super::*;

    #[test]
    fn everyday_git_meets_no_rule() {
        let project = repository();
        project.host(ADD_HOOK_AND_PAGER);
        let mut session = project.serve(&[]);
        for script in EVERYDAY_GIT {
            session.allowed(script);
        }
        project.host("git -C kept status");
        assert_eq!(
            project.host("git fsck --no-dangling; git log -1 --format=%s; cat lib/f; git -C lib status -s"),
            "six\n1\n"
        );
    }
}
