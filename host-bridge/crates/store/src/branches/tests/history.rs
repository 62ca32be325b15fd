//! The versions of a path.

use vmtool_base::stored::sha256_hex;

use super::{Bed, ONE_COMMIT, PRUNE};
use crate::branches::{Version, Versions};

fn content(text: &str) -> Option<Version> {
    Some(Version::Content(text.into()))
}

fn on_host(bed: &Bed, path: &str) -> Option<Version> {
    bed.history().versions(path.as_ref()).on_host
}

#[test]
fn each_of_the_three_commits_has_its_own_version() {
    let bed = Bed::new(ONE_COMMIT);
    bed.host("echo later > base; git commit -qam later; cp -af .git ../snapshot; git rm -q base; git commit -qm gone");
    let expected =
        Versions { at_start: content("base\n"), in_snapshot: content("later\n"), on_host: Some(Version::Absent) };
    assert_eq!(bed.history().versions("base".as_ref()), expected);
}

#[test]
fn a_commit_that_the_host_has_pruned_is_read_from_the_snapshot() {
    let bed = Bed::new("git init -q -b main; c old; c base");
    bed.host(&format!("git reset -q --hard HEAD~; {PRUNE}"));
    assert_eq!(bed.history().versions("base".as_ref()).in_snapshot, content("base\n"));
}

#[test]
fn content_is_what_git_has_checked_out() {
    let files = ["text", "sub/lf.txt", "sub/wide.txt", "a b", "new\nline", "binary", "empty"];
    let bed = Bed::new(
        "git config --global core.autocrlf true; git init -q; mkdir sub
         printf 'lf.txt eol=lf\\nwide.txt working-tree-encoding=UTF-16LE\\n' > sub/.gitattributes
         printf 'a\\nb\\nc' | tee text sub/lf.txt 'a b' >/dev/null; printf 'a\\0\\n\\0' | tee sub/wide.txt binary >/dev/null
         printf a > $'new\\nline'; touch empty; git add . 2>/dev/null; git commit -qm all; git rm -qrf .; git reset -q --hard",
    );
    assert_eq!(bed.host("cat text"), "a\r\nb\r\nc");
    let mut history = bed.history();
    for name in files {
        let checked_out = std::fs::read(bed.path("host").join(name)).unwrap();
        assert_eq!(history.versions(name.as_ref()).on_host, Some(Version::Content(checked_out)), "{name}");
    }
}

#[test]
fn no_filter_is_run() {
    let bed = Bed::new(ONE_COMMIT);
    bed.host("echo '* filter=x' > .gitattributes; for place in --local --global; do git config $place filter.x.smudge rev; done");
    assert_eq!(on_host(&bed, "base"), content("base\n"));
}

#[test]
fn a_symlink_is_its_target_and_nothing_is_below_it() {
    let bed = Bed::new("git init -q; ln -s there link; git add link; c base");
    assert_eq!(on_host(&bed, "link"), content("there"));
    assert_eq!(on_host(&bed, "link/below"), Some(Version::Absent));
}

#[test]
fn large_files_and_lfs_files_are_known_by_their_hashes() {
    let bed = Bed::new(
        "git init -q; git lfs install >/dev/null; git lfs track '*.bin' >/dev/null; truncate -s 9M large; git add .; c a.bin",
    );
    assert_eq!(on_host(&bed, "large"), Some(Version::Sha256(sha256_hex(&vec![0; 9 << 20]))));
    assert_eq!(on_host(&bed, "a.bin"), Some(Version::Sha256(sha256_hex(b"a.bin\n"))));
}

#[test]
fn a_path_in_a_submodule_is_looked_up_there() {
    let bed = Bed::new(&format!("(git init -q ../up; cd ../up; c inner); {ONE_COMMIT}; git submodule -q add ../up up"));
    let expected = Versions { at_start: None, in_snapshot: content("inner\n"), on_host: content("inner\n") };
    assert_eq!(bed.history().versions("up/inner".as_ref()), expected);
}

#[test]
fn a_file_that_a_partial_clone_lacks_is_unknown_and_not_absent() {
    let bed = Bed::new(
        "(git init -q ../up; cd ../up; c base); git clone -q --filter=blob:none --no-checkout file://$PWD/../up .",
    );
    assert_eq!(on_host(&bed, "base"), None);
    assert_eq!(on_host(&bed, "other"), Some(Version::Absent));
}

#[test]
fn without_git_nothing_is_known() {
    let bed = Bed { has_git: false, ..Bed::new(ONE_COMMIT) };
    assert_eq!(bed.history().versions("base".as_ref()), Versions::default());
}
