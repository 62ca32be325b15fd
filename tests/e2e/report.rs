//! `vmtool status --report`.

use vmtool_tests::{Project, run, setting};

/// Runs it, checks that it names none of the user's folders, and returns its exit code and its lines.
fn report(project: &Project, options: &[&str]) -> (Option<i32>, String) {
    let outcome = run(project.vmtool(&["status", "--report"]).args(options));
    let root = project.outside("").display().to_string();
    assert!(!outcome.stdout.contains(&root) && !outcome.stdout.contains("private"), "{}", outcome.stdout);
    let lines = outcome.stdout.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ") + "\n");
    (outcome.code, lines.collect())
}

#[test]
fn it_has_versions_and_counts_but_none_of_the_users_names() {
    let mut project = Project::default();
    project.env.insert("PRIVATE_TOKEN".into(), "private-value".into());
    project.write("../private-mount/file", "");
    project.configure("[guard]\ndeny-read = ['private-file']\n[policy]\ndeny-commands = ['private-command']\n");
    let options = "--allow-host private.test --secret PRIVATE_TOKEN=private.test --env A=private-env --keep private-disk \
        --mount ../private-mount";
    let (code, report) = report(&project, &options.split(' ').collect::<Vec<_>>());
    assert_eq!(code, Some(0), "{report}");
    for line in [
        &format!("vmtool {}\n", env!("CARGO_PKG_VERSION")),
        &format!("machine {}\n", setting("VMTOOL_TEST_BACKEND")),
        "git git version ",
        "in use kept disk, undo, guard rules, policy\n",
        "network allowed hosts: 1, mapped hosts: 0, secrets: 1,",
    ] {
        assert!(report.contains(line), "{line:?} is missing from:\n{report}");
    }
}

#[test]
fn a_broken_config_is_reported_instead_of_ending_the_report() {
    let project = Project::default();
    project.configure("cpus = 0\n");
    let (code, report) = report(&project, &[]);
    assert_eq!(code, Some(1));
    assert!(
        report.contains("host kernel ") && report.contains("error ~/.config/vmtool/config.toml, line "),
        "{report}"
    );
}
