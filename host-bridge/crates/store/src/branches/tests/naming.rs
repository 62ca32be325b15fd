//! Which branches arrive, and under which names.

use super::{Bed, ONE_COMMIT, PRUNE};

/// Returns a fork whose commit `one` has been merged, and which has the further commit `two`.
fn merged_once() -> Bed {
    let bed = Bed::new(ONE_COMMIT);
    bed.fork("c one");
    bed.assert_merge_gives("fork/x=one,main=base");
    bed.fork("c two");
    bed
}

#[test]
fn new_commits_arrive_without_changing_the_index_or_head() {
    let bed = Bed::new(ONE_COMMIT);
    bed.fork("c one; c two");
    let before = bed.host("c mine; cksum .git/index .git/HEAD");
    let report = bed.assert_merge_gives("fork/x=two,main=mine");
    assert_eq!(report.branches[0].to_string(), "fork/x (2 new commits): Add two");
    assert_eq!(bed.host("cksum .git/index .git/HEAD"), before);
    assert!(bed.merge().is_empty());
}

#[test]
fn only_branches_that_head_does_not_contain_get_their_own_names() {
    let bed = Bed::new("git init -q -b main; c old; c base");
    bed.fork("git branch older HEAD~; git switch -qc 'fix/$(a)'; c side; git switch -q main; c one; git branch inside; c two");
    bed.assert_merge_gives("fork/x=two,fork/x-fix-a=side,main=base");
}

#[test]
fn branches_whose_plain_names_are_equal_both_arrive() {
    let bed = Bed::new(ONE_COMMIT);
    bed.fork("git switch -qc a/b; c one; git switch -qc a-b main; c two; git switch -q main");
    bed.assert_merge_gives("fork/x-a-b=one,fork/x-a-b-2=two,main=base");
}

#[test]
fn detached_heads_arrive() {
    let bed = Bed::new(ONE_COMMIT);
    bed.fork("git worktree add -q --detach ../other; git switch -q --detach; c one; cd ../other; c two");
    bed.assert_merge_gives("fork/x=one,fork/x-other=two,main=base");
}

#[test]
fn the_first_commit_of_an_empty_repository_arrives() {
    let bed = Bed::new("git init -q -b main");
    bed.fork("c one");
    bed.assert_merge_gives("fork/x=one");
}

#[test]
fn commits_that_the_host_has_fetched_do_not_arrive_again() {
    let bed = Bed::new(ONE_COMMIT);
    bed.fork("c one");
    bed.host("git pull -q ../fork main; c mine");
    assert!(bed.merge().is_empty());
}

#[test]
fn a_branch_that_the_user_has_deleted_since_the_snapshot_does_not_come_back() {
    let bed = Bed::new("git init -q -b main; c base; git switch -qc old; c old; git switch -q main");
    bed.fork("c one");
    bed.host(&format!("git branch -qD old; {PRUNE}"));
    bed.assert_merge_gives("fork/x=one,main=base");
}

#[test]
fn a_later_merge_moves_the_branch_even_if_it_is_packed() {
    let bed = merged_once();
    let previous = bed.host("git gc -q; git rev-parse fork/x");
    assert_eq!(bed.assert_merge_gives("fork/x=two,main=base").branches[0].previous, Some(previous));
}

#[test]
fn a_branch_that_the_user_has_moved_is_left_alone() {
    let bed = merged_once();
    bed.host("git switch -q fork/x; c mine; git switch -q main");
    bed.assert_merge_gives("fork/x=mine,fork/x-2=two,main=base");
    bed.fork("c three");
    bed.assert_merge_gives("fork/x=mine,fork/x-2=three,main=base");
}

#[test]
fn a_branch_that_is_in_use_is_left_alone() {
    let rebase = "git switch -q fork/x; git rebase -q -x false main 2>/dev/null || true";
    for script in ["git switch -q fork/x", "git worktree add -q ../other fork/x", rebase] {
        let bed = merged_once();
        bed.host(script);
        bed.assert_merge_gives("fork/x=one,fork/x-2=two,main=base");
    }
}

#[test]
fn commits_that_a_moved_branch_leaves_get_their_own_name() {
    let bed = Bed::new(ONE_COMMIT);
    bed.fork("git switch -qc a; c one");
    bed.merge();
    bed.fork("git switch -qc b main; c two");
    bed.assert_merge_gives("fork/x=two,fork/x-a=one,main=base");
}

#[test]
fn the_users_own_branches_keep_their_names() {
    for (name, expected) in [
        ("fork", "fork=base,fork-x=one,main=base"),
        ("fork/x", "fork/x=base,fork/x-2=one,main=base"),
        ("fork/x/y", "fork/x-2=one,fork/x/y=base,main=base"),
    ] {
        let bed = Bed::new(ONE_COMMIT);
        bed.fork("c one");
        bed.host(&format!("git branch {name}; git pack-refs --all"));
        bed.assert_merge_gives(expected);
    }
}

#[test]
fn a_branch_that_the_user_creates_after_the_plan_is_not_overwritten() {
    let bed = Bed::new(ONE_COMMIT);
    bed.fork("c one");
    let plan = bed.plan();
    bed.host("git branch fork/x");
    let report = bed.apply(plan);
    assert!(report.branches.is_empty() && report.left_behind[0].contains("merge again"), "{report:?}");
    assert_eq!(bed.branches(), "fork/x=base,main=base");
    assert_eq!(bed.host("find .git -name '*.lock'"), "");
}

#[test]
fn a_lock_of_git_is_respected() {
    let bed = merged_once();
    bed.host("touch .git/refs/heads/fork/x.lock");
    assert!(bed.merge().left_behind[0].contains("x.lock exists"));
    bed.host("rm .git/refs/heads/fork/x.lock");
    bed.assert_merge_gives("fork/x=two,main=base");
}

#[test]
fn new_stashes_and_tags_are_reported() {
    let bed = Bed::new("git init -q -b main; c base; git tag old; echo 0 > base; git stash -q");
    bed.fork("git tag v1; git tag -m v2 v2; for n in 1 2; do echo $n > base; git stash -q; done");
    let report = bed.assert_merge_gives("main=base");
    assert_eq!(report.left_behind, ["2 stashes stay in the fork", "the tags v1, v2 stay in the fork"]);
}

#[test]
fn without_git_only_a_fork_with_commits_is_reported() {
    let bed = Bed { has_git: false, ..Bed::new(ONE_COMMIT) };
    bed.fork("git switch -qc other; git gc -q");
    assert!(bed.merge().is_empty());
    bed.fork("c one");
    bed.assert_merge_fails_with("git is not installed");
}
