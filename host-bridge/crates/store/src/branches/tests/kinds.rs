//! The kinds of repositories that commits can arrive in.

use super::{Bed, ONE_COMMIT, PRUNE};

const UPSTREAM: &str = "(git init -q -b main ../up; cd ../up; c first; c second; c base)";
const WITH_LFS: &str =
    "git init -q -b main; git lfs install >/dev/null; git lfs track '*.bin' >/dev/null; git add .; c base";

#[test]
fn history_that_the_host_has_pruned_comes_along() {
    let bed = Bed::new("git init -q -b main; c old; c base; git gc -q");
    bed.fork("c one");
    bed.host(&format!("git reset -q --hard HEAD~; {PRUNE}; ! git cat-file -e {}", bed.start_commit));
    assert_eq!(bed.assert_merge_gives("fork/x=one,main=old").branches[0].new_commits, 1);
    assert_eq!(bed.host("git show fork/x:base"), "base");
}

#[test]
fn only_new_objects_arrive_from_a_fork_that_has_repacked() {
    let bed = Bed::new(ONE_COMMIT);
    bed.fork("c one; git gc -q");
    bed.assert_merge_gives("fork/x=one,main=base");
    assert_eq!(bed.host("git count-objects -v | grep in-pack"), "in-pack: 3");
}

#[test]
fn sha256() {
    let bed = Bed::new("git init -q -b main --object-format=sha256; c base");
    bed.fork("c one");
    bed.assert_merge_gives("fork/x=one,main=base");
}

#[test]
fn a_fork_with_another_hash_function_keeps_its_commits() {
    let bed = Bed::new(ONE_COMMIT);
    bed.fork("rm -rf .git; git init -q --object-format=sha256; c one");
    bed.assert_merge_fails_with("another hash function");
}

#[test]
fn reftables_are_read_and_written() {
    for hash in ["sha1", "sha256"] {
        let bed = Bed::new(&format!("git init -q -b main --ref-format=reftable --object-format={hash}; c base"));
        bed.fork("git switch -qc side; c side; git switch -q --detach main; c one");
        bed.assert_merge_gives("fork/x=one,fork/x-side=side,main=base");
        bed.fork("c two");
        bed.assert_merge_gives("fork/x=two,fork/x-side=side,main=base");
        bed.fork("c three");
        bed.host("git worktree add -q ../other fork/x");
        bed.assert_merge_gives("fork/x=two,fork/x-2=three,fork/x-side=side,main=base");
    }
}

#[test]
fn a_shallow_clone() {
    let bed = Bed::new(&format!("{UPSTREAM}; git clone -q --depth 1 file://$PWD/../up ."));
    bed.fork("c one");
    bed.assert_merge_gives("fork/x=one,main=base");
}

#[test]
fn commits_on_shallow_history_that_the_host_lacks_arrive_once_it_has_fetched() {
    let bed = Bed::new(&format!("{UPSTREAM}; git clone -q --depth 1 file://$PWD/../up ."));
    bed.fork("(cd ../up; c third; c fourth); git fetch -q --depth 1; git reset -q --hard origin/main; c one");
    bed.assert_merge_fails_with("fetch what the fork has fetched");
    bed.host("git fetch -q");
    bed.assert_merge_gives("fork/x=one,main=base");
}

#[test]
fn a_partial_clone_gets_commits_whose_other_files_are_missing() {
    let bed = Bed::new(&format!("{UPSTREAM}; git clone -q --filter=blob:none --no-checkout file://$PWD/../up ."));
    bed.host("mv ../up ../away");
    bed.fork("git read-tree HEAD; echo one > one; git add one; git update-ref HEAD $(git commit-tree -m 'Add one' -p HEAD $(git write-tree --missing-ok))");
    bed.assert_merge_gives("fork/x=one,main=base");
}

#[test]
fn a_partial_clone_gets_no_commit_with_a_file_that_nobody_has() {
    let bed = Bed::new(&format!("{UPSTREAM}; git clone -q --filter=blob:none file://$PWD/../up ."));
    bed.fork("c one; rm -f .git/objects/$(git rev-parse HEAD:one | sed 's,..,&/,')");
    bed.assert_merge_fails_with("missing");
}

#[test]
fn a_host_that_borrows_objects() {
    let bed = Bed::new(&format!("{UPSTREAM}; git clone -q --shared ../up ."));
    bed.fork("c one");
    bed.assert_merge_gives("fork/x=one,main=base");
}

#[test]
fn a_submodule_gets_its_own_branch() {
    let bed =
        Bed::new(&format!("{UPSTREAM}; {ONE_COMMIT}; git submodule -q add ../up libs/up; git commit -qm 'Add up'"));
    bed.fork("(cd libs/up; c inner); git commit -qam 'Add inner'");
    let report = bed.assert_merge_gives("fork/x=inner,main=up");
    assert_eq!(report.branches[1].to_string(), "fork/x in .git/modules/libs/up (1 new commit): Add inner");
    assert_eq!(bed.host("git -C libs/up rev-parse fork/x"), bed.host("git rev-parse fork/x:libs/up"));
}

#[test]
fn a_submodule_that_only_the_fork_has_is_reported_if_it_has_commits() {
    let bed = Bed::new(&format!("{UPSTREAM}; {ONE_COMMIT}"));
    bed.fork("git submodule -q add ../up up; git -C up switch -q --detach HEAD~");
    assert!(bed.merge().is_empty());
    bed.fork("cd up; c inner");
    bed.assert_merge_fails_with("you do not have that repository");
}

#[test]
fn the_lfs_objects_of_new_commits_arrive() {
    let bed = Bed::new(WITH_LFS);
    bed.fork("echo unused | git lfs clean >/dev/null; c a.bin");
    bed.assert_merge_gives("fork/x=a.bin,main=base");
    assert_eq!(bed.host("git switch -q fork/x; cat a.bin; find .git/lfs/objects -type f | wc -l"), "a.bin\n1");
}

#[test]
fn a_forged_lfs_object_is_refused() {
    let bed = Bed::new(WITH_LFS);
    bed.fork("c a.bin; file=$(find .git/lfs/objects -type f); rm -f $file; echo forge > $file");
    bed.assert_merge_fails_with("does not match its hash");
}
