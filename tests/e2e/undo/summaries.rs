//! What receipts, the log and `undo --dry-run` say about calls that change many files, or git's refs.

use serde_json::{Value, json};
use vmtool_tests::{Project, Session, shared_vm};

#[test]
fn a_dry_run_sums_up_a_large_install_by_folder() {
    let (project, mut session) = shared_vm();
    project.host("mkdir src; echo 1 | tee package.json src/old");
    session
        .sh("mkdir -p node_modules/{a,b,c} vendor/lib; touch node_modules/{a,b,c}/{1..10} vendor/lib/{1..101} src/new
         rm src/old; echo 2 > package.json");
    let plan = project.run_vmtool("undo --dry-run").ok();
    let expected = "
  remove 30 files in node_modules
  revert package.json
  remove src/new
  restore src/old
  remove 101 files in vendor/lib
";
    assert_eq!(plan.split_once("That will:").unwrap().1, expected);
}

#[test]
fn receipts_name_changed_refs_and_keep_held_changes_apart() {
    let project = Project::default();
    project.set_git_user();
    project.host(
        "git init -q -b main; echo 1 > f; git add f; git commit -qm first; git tag v1; git switch -qc work
         echo 2 > f; git commit -qam second; git gc -q",
    );
    let mut session = project.serve(&[]);
    session.call("initialize", json!({"protocolVersion": 1, "interactive": true}));
    branches_that_moved_or_went_are_named_with_their_old_commits(&project, &mut session);
    refs_that_end_as_they_began_are_not_named(&mut session);
    a_held_change_is_not_a_change_of_the_users_files(&project, &mut session);
}

fn branches_that_moved_or_went_are_named_with_their_old_commits(project: &Project, session: &mut Session) {
    let [main, work] = ["main", "work"].map(|name| project.host(&format!("git rev-parse {name}"))[..7].to_owned());
    session.sh("git reset -q --hard HEAD~; git branch -qD main; git tag -d v1; git branch new");
    let expected = format!(
        "changed f; created branch new; moved branch work (was {work}); deleted branch main (was {main}), tag v1 (was {main})"
    );
    assert_eq!(session.next_receipt(), expected);
    assert!(project.run_vmtool("log").ok().contains(&expected));
}

fn refs_that_end_as_they_began_are_not_named(session: &mut Session) {
    session.sh("git branch brief; git branch -qD brief; git pack-refs --all");
    let receipt = session.next_receipt();
    assert!(receipt.ends_with(" in .git") && !receipt.contains("branch"), "{receipt}");
}

fn a_held_change_is_not_a_change_of_the_users_files(project: &Project, session: &mut Session) {
    session.sh("mkdir .claude; touch .claude/hook.sh plain");
    let receipt = session.next_receipt();
    assert_eq!(receipt.split(". Held for your review").next(), Some("created plain"));
    let diff: Value = serde_json::from_str(&project.run_vmtool("diff --json").ok()).unwrap();
    let held = diff["files"].as_array().unwrap().iter().filter(|file| file["held"] == true);
    assert_eq!(held.map(|file| &file["path"]).collect::<Vec<_>>(), [".claude/hook.sh"]);
}
