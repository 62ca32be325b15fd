//! The guest cannot give the host's git anything to run, and everyday git works.

use vmtool_tests::Project;

use crate::guard_files::{SNAPSHOT, refs, routes_to};

fn repository() -> Project {
    let project = Project::default();
    project.host(
        "git config --global user.name A; git config --global user.email a@example.test
         git init -qb main; echo 1 > f; touch spare; git add .; git commit -qm one",
    );
    project
}

/// Makes what is a git folder but for its HEAD, so that anything can be put in it.
const ALMOST: &str =
    "almost() { rm -rf $1; mkdir -p $1/{objects,refs,hooks}; }; finish() { echo 'ref: refs/heads/a' > $1/HEAD; }";

#[test]
fn no_hook_can_be_created_or_changed() {
    let project = repository();
    project.host(
        "mkdir scripts .githooks; for hook in .git/hooks/pre-commit scripts/push scripts/twin .githooks/commit-msg; do echo true > $hook; done
         ln -s ../../scripts/push .git/hooks/pre-push; ln scripts/twin .git/hooks/post-merge; ln -s ../../scripts/later .git/hooks/update
         git config core.hooksPath .githooks
         git init -q deep/er; git -C deep/er config core.hooksPath ../../far
         git init -q a/b; git -C a/b config core.hooksPath ../hooks; mkdir -p c/hooks; touch c/hooks/pre-commit",
    );
    let before = project.host(SNAPSHOT);
    let mut session = project.serve(&["--root"]);
    session.denied("git-hook", &refs(&routes_to(".git/hooks/pre-commit")));
    session.denied(
        "git-hook",
        &[
            "touch .git/hooks/post-checkout",
            "ln -s /bin/true .git/hooks/post-checkout",
            "mv .git/hooks/pre-rebase.sample .git/hooks/pre-rebase",
            "echo x > scripts/push",
            "echo x > scripts/twin",
            "touch scripts/later",
            "touch .githooks/pre-commit",
            "touch deep/er/.git/hooks/pre-commit",
            "mv c/hooks far",
            "ln -s c/hooks far",
            // The repository goes to where its relative path finds the guest's files.
            "mv a/b c/b",
        ],
    );
    session.denied("uninspectable", &["chmod 0 .git", "chmod 100 .git/hooks"]);
    assert_eq!(project.host(SNAPSHOT), before);

    let planted = |then: &str| format!("{ALMOST}; almost new; touch new/hooks/pre-commit; {then}");
    session.denied(
        "git-hook",
        &refs(&[
            "git init -q own; touch own/.git/hooks/pre-commit".to_owned(),
            "git init -q --bare bare; touch bare/hooks/update".to_owned(),
            "rm -r own/.git/hooks; mv c/hooks own/.git/hooks".to_owned(),
            "mkdir -p second/.githooks; touch second/.githooks/pre-commit; echo 'gitdir: ../.git' > second/.git"
                .to_owned(),
            planted("finish new"),
            planted("mv new c/.git"),
            planted("ln -s ../new c/.git"),
            planted("mkdir -p link; finish link; echo ../new > link/commondir"),
        ]),
    );
    session.denied("uninspectable", &[&planted("chmod 100 new/hooks; trap 'chmod 700 new/hooks' EXIT; finish new")]);
    // A file that is open for writing comes under the rule too.
    session.denied("git-hook", &["exec 3> open; echo a >&3; git init -q late; mv open late/.git/hooks/x.sample; echo b >&3; mv late/.git/hooks/{x.sample,update}"]);

    project.host("git init -q cloned-later; echo true > cloned-later/.git/hooks/pre-commit");
    session.denied("git-hook", &["echo x >> cloned-later/.git/hooks/pre-commit"]);
    session
        .allowed("git commit -q --allow-empty -m two 2> /dev/null; mv cloned-later renamed; rm -rf renamed deep .git");
}

#[test]
fn a_config_is_judged_by_its_content_and_pointers_stay_in_the_shares() {
    let project = repository();
    project.host("git config alias.mine '!echo mine'; git config include.path ../included; printf '[user]\\n' > included; git init -q ../outside");
    let mut session = project.serve(&["--root"]);
    let unsafe_config = "printf '[core]\\nfsmonitor = ./x\\n'";
    let before = project.host("git config --local --includes --list");
    session.denied(
        "git-config",
        &refs(&[
            "git config core.fsmonitor ./x".to_owned(),
            "git config alias.mine '!echo theirs'".to_owned(),
            "git remote add helper 'ext::sh -c x'".to_owned(),
            "git config --add include.path ../f".to_owned(),
            "git config --file included core.pager x".to_owned(),
            ": > .git/config".to_owned(),
            format!("{unsafe_config} >> .git/config"),
            format!("{unsafe_config} >> included"),
            format!("{unsafe_config} > .git/config.worktree"),
            format!("{unsafe_config} > mine; mv mine .git/config"),
            format!("{ALMOST}; almost new; {unsafe_config} > new/config; finish new"),
            // Judged when it is moved in, and then written through the descriptor that is still open.
            format!("cp .git/config mine; exec 3>> mine; echo >&3; mv mine .git/config; {unsafe_config} >&3"),
        ]),
    );
    session.denied(
        "uninspectable",
        &[
            "ln .git/config second-name",
            "cp .git/config mine; ln mine twin; mv mine .git/config",
            "printf '[core \"pager\\0\"]\\n' >> .git/config",
        ],
    );
    assert_eq!(project.host("git config --local --includes --list"), before);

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
    // The user's own settings survive what the guest may do.
    session.allowed("git remote add origin git@git.test:a.git; git config branch.main.remote origin; echo '[pull] ff = only' >> .git/config");
    assert_eq!(project.host("git mine; git config pull.ff"), "mine\nonly\n");
}

#[test]
fn everyday_git_meets_no_rule() {
    let project = repository();
    project.host(
        "printf '#!/bin/sh\\n' > .git/hooks/pre-commit; chmod +x .git/hooks/pre-commit; git config core.pager cat",
    );
    let mut session = project.serve(&[]);
    for script in [
        "git init -q --bare remote.git; git remote add origin remote.git; git push -qu origin main",
        "git clone -qb main remote.git clone; test \"$(git -C clone config core.symlinks)\" = ''; cp -a clone copy; mv copy moved; rm -rf moved",
        "git checkout -qb topic; echo 2 > g; git add g; git commit -qm two; git checkout -q main; echo 3 > f; git stash -q; git stash pop -q",
        "git commit -qam three; git rebase -q main topic; git branch -m renamed; git gc -q",
        "git worktree add -q tree main; git -C tree commit -q --allow-empty -m four; git worktree move tree tree2; git worktree remove tree2",
        "git worktree add -q /tmp/tree main; git worktree add -q kept",
        "git -c protocol.file.allow=always submodule -q add -b main /workspace/remote.git sub; git commit -qm five; git mv sub lib",
        "git commit -qm six; git submodule -q deinit lib; git -c protocol.file.allow=always submodule -q update --init",
    ] {
        session.allowed(script);
    }
    project.host("git worktree repair kept; git -C kept status");
    assert_eq!(
        project.host("git fsck --no-dangling; git log -1 --format=%s; cat lib/f; git -C lib status -s"),
        "six\n1\n"
    );
}

#[test]
fn a_linked_worktree_is_guarded_across_its_two_shares() {
    let mut project = repository();
    project.host("git config core.hooksPath .githooks; git worktree add -q ../linked");
    let main = project.workspace.clone();
    project.workspace = project.outside("linked");
    let mut session = project.serve(&[]);
    session.denied(
        "git-hook",
        &["mkdir .githooks; touch .githooks/pre-commit", &format!("touch {}/.git/hooks/pre-commit", main.display())],
    );
    session.denied("git-config", &["git config core.editor x"]);
    session.denied("git-pointer", &["echo /tmp >> $(git rev-parse --git-common-dir)/objects/info/alternates"]);
    session.allowed("git commit -q --allow-empty -m two; git branch -qu main");
}
