//! The long forms of other tests, for `scripts/test --full`.

use vmtool_tests::Project;

use crate::{conformance, model, workspace};

#[test]
fn long_fsx_runs_pass() {
    conformance::fsx(&[2, 3, 4], 10_000);
}

#[test]
fn cpythons_os_and_shutil_tests_differ_only_as_documented() {
    let mut differing = conformance::cpython("test_os test_shutil", 300);
    differing.retain(|case| !(case.contains(".ExtendedAttributeTests.") && case.ends_with("ok -> skipped")));
    assert_eq!(differing, [""; 0]);
}

#[test]
fn both_sides_agree_over_more_seeds() {
    let runs: [(u64, u32, &[&str]); 3] = [(1, 80, &[]), (2, 300, &[]), (3, 150, &["--strict-sync"])];
    for (seed, rounds, options) in runs {
        let project = Project::default();
        model::compare_views(&project, &mut project.serve(options), seed, rounds);
    }
}

#[test]
fn memory_grows_no_faster_than_the_files_seen() {
    let (small, large) = (workspace::walk_under_a_low_limit(20_000), workspace::walk_under_a_low_limit(200_000));
    println!("the VMM's heap: {small} KiB for 20,000 files, {large} KiB for 200,000");
    assert!(large <= small * 10);
}
