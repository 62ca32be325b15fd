//! A fork's git folder that is damaged, or crafted by the guest.

use super::{Bed, ONE_COMMIT};

/// `file REVISION` prints the path of a loose object.
const FILE: &str = "file() { echo .git/objects/$(git rev-parse $1 | sed 's,..,&/,'); }";

#[test]
fn the_forks_config_and_hooks_have_no_effect() {
    let bed = Bed::new(ONE_COMMIT);
    bed.fork(
        "c one; printf '#!/bin/sh\\ntouch %s/ran\\n' $HOME > ../run; chmod +x ../run
         cp ../run .git/hooks/reference-transaction
         git config core.fsmonitor $HOME/run; git config core.alternateRefsCommand $HOME/run; echo '[' >> .git/config",
    );
    bed.assert_merge_gives("fork/x=one,main=base");
    assert!(!bed.path("ran").exists());
}

#[test]
fn objects_behind_the_forks_alternates_or_symlinks_are_not_read() {
    for script in [
        "echo $HOME/private/.git/objects > .git/objects/info/alternates",
        "rm -rf .git/objects; ln -s $HOME/private/.git/objects .git/objects",
        "rm -rf .git/objects/pack; ln -s $HOME/private/.git/objects/pack .git/objects/pack",
        "ln -s $HOME/private/.git/objects/pack/* .git/objects/pack",
    ] {
        let bed = Bed::new(ONE_COMMIT);
        let secret = bed.run("", "git init -q private; cd private; c secret; git gc -q; git rev-parse HEAD");
        bed.fork(&format!("{script}; echo {secret} > .git/refs/heads/main; git cat-file -e HEAD:secret"));
        bed.assert_merge_fails_with("bad object");
    }
}

#[test]
fn an_object_whose_content_is_forged_is_refused() {
    let bed = Bed::new(ONE_COMMIT);
    bed.fork(&format!("{FILE}; c one; cp -f $(file $(echo forged | git hash-object -w --stdin)) $(file HEAD:one)"));
    bed.assert_merge_fails_with("git ");
}

#[test]
fn a_tree_that_would_write_into_the_git_folder_is_refused() {
    let bed = Bed::new(ONE_COMMIT);
    bed.fork(
        "tree=$(printf '40000 tree %s\\t.git\\n' $(git rev-parse HEAD^{tree}) | git mktree)
         git update-ref HEAD $(git commit-tree -m x -p HEAD $tree)",
    );
    bed.assert_merge_fails_with("hasDotgit");
}

#[test]
fn history_that_the_fork_only_claims_to_be_shallow_is_refused() {
    let bed = Bed::new(ONE_COMMIT);
    bed.fork("c one; c two; git rev-parse HEAD > .git/shallow");
    bed.assert_merge_fails_with("git index-pack failed");
}

#[test]
fn bad_refs_do_not_keep_a_good_branch_out() {
    let bed = Bed::new(ONE_COMMIT);
    bed.fork(
        "c one; tag=$(git tag -m t t $(git commit-tree -m x HEAD^{tree}); git rev-parse t); cd .git/refs/heads
         echo $tag > tag; printf '%040d\\n' 1 > missing; seq 9999 > junk; mkfifo fifo; ln -s /dev/zero zero",
    );
    let report = bed.merge();
    assert_eq!(bed.branches(), "fork/x=one,main=base");
    assert_eq!(report.left_behind.iter().filter(|line| line.starts_with("the commits of")).count(), 2, "{report:?}");
}

#[test]
fn a_list_of_reftables_cannot_name_other_files() {
    let bed = Bed::new(ONE_COMMIT);
    bed.fork("mkdir .git/reftable; echo ../../../other.ref > .git/reftable/tables.list");
    bed.assert_merge_fails_with("tables.list is damaged");
}

#[test]
fn a_commit_message_is_safe_to_print() {
    let bed = Bed::new(ONE_COMMIT);
    bed.fork("git commit -q --allow-empty -m $'a\\e[2Jb'");
    assert!(!bed.merge().branches[0].to_string().contains('\u{1b}'));
}
