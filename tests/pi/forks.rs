//! Pi in a fork: the footer, `/vmtool fork`, and several sessions at once.

use serde_json::json;
use vmtool_tests::{Project, setting};

use crate::driver::{Pi, assert_fails, ok, project};

fn repository() -> Project {
    let project = project();
    project.set_git_user();
    project.host("git init -qb main; seq 40 > shared; echo old | tee a b c; git add .; git commit -qm one");
    project
}

fn start_in_fork(project: &Project, name: &str) -> Pi {
    Pi::start(project, &setting("VMTOOL_BIN"), &["pi", "--fork", name])
}

/// Runs `/vmtool fork` with one answer for each dialog, and returns the dialogs' texts.
fn review(pi: &mut Pi, answers: &[&str]) -> Vec<String> {
    let earlier = pi.questions().len();
    pi.step(json!({"prompt": "/vmtool fork", "selects": answers}));
    let questions = pi.questions().split_off(earlier);
    assert_eq!(questions.len(), answers.len(), "{questions:?} {:?}", pi.notices());
    questions
}

#[test]
fn a_fork_is_reviewed_and_merged_file_by_file() {
    let project = repository();
    let mut pi = start_in_fork(&project, "try");
    pi.wait_for_footer(", fork try");
    ok(pi.bash("echo new | tee a b c; git commit -qam two"));
    assert!(pi.seen()["model"]["systemPrompt"].as_str().unwrap().contains("a fork of it named try"));
    undo_works_in_the_fork(&project, &mut pi);
    dismissing_a_dialog_merges_nothing(&project, &mut pi);
    only_the_chosen_files_arrive(&project, &mut pi);
    a_conflict_is_named_and_the_rest_can_be_merged(&project, &mut pi);
    a_guarded_file_arrives_only_after_its_own_question(&project, &mut pi);
    the_model_hears_only_of_an_undo_in_its_own_fork(&project, &mut pi);
    pi.quit();
}

fn undo_works_in_the_fork(project: &Project, pi: &mut Pi) {
    ok(pi.bash("rm a shared"));
    pi.step(json!({"prompt": "/vmtool undo", "confirms": true}));
    assert_eq!(ok(pi.bash("cat a; git status --short")), "new\n");
    assert!(pi.notices().contains(&"vmtool: deleted a, shared".to_owned()), "{:?}", pi.notices());
    assert_eq!(project.host("cat a; git status --short; git log --all --format=%s"), "old\none\n");
}

fn dismissing_a_dialog_merges_nothing(project: &Project, pi: &mut Pi) {
    review(pi, &["Review", "Take", "no such option"]);
    assert_eq!((pi.notices().pop().unwrap(), project.read("a")), ("Nothing was merged.".into(), "old\n".into()));
}

fn only_the_chosen_files_arrive(project: &Project, pi: &mut Pi) {
    let questions = review(pi, &["Review", "Take", "Skip", "Finish", "Skip"]);
    assert!(questions[0].contains("changed a\nchanged b\nchanged c\nbranch "), "{questions:?}");
    assert!(["1 of 3: changed a", "-old", "+new"].iter().all(|part| questions[1].contains(part)), "{questions:?}");
    assert_eq!(project.host("cat a b c; git log --all --format=%s"), "new\nold\nold\none\n");
}

fn a_conflict_is_named_and_the_rest_can_be_merged(project: &Project, pi: &mut Pi) {
    project.write("b", "mine\n");
    let questions = review(pi, &["Merge all but"]);
    assert!(questions[0].contains("in conflict:\n  b"), "{questions:?}");
    assert_eq!(
        project.host("cat b c; git log -1 --format=%s; git log --all --format=%s | sort"),
        "mine\nnew\none\none\ntwo\n"
    );
    project.write("b", "old\n");
}

fn a_guarded_file_arrives_only_after_its_own_question(project: &Project, pi: &mut Pi) {
    assert!(!ok(pi.bash("echo guest > .envrc")).contains("[vmtool"));
    let questions = review(pi, &["Merge all", "Later"]);
    assert!(questions[1].starts_with("Accept 1 held change?") && questions[1].contains("+guest"), "{questions:?}");
    pi.wait_for_footer(", fork try, 1 held");
    assert_eq!(project.host("test ! -e .envrc; cat b"), "new\n");
    pi.step(json!({"prompt": "/vmtool held", "selects": "Accept"}));
    assert_eq!(project.read(".envrc"), "guest\n");
    review(pi, &[]);
    assert!(pi.notices().pop().unwrap().starts_with("The fork try has nothing"));
}

fn the_model_hears_only_of_an_undo_in_its_own_fork(project: &Project, pi: &mut Pi) {
    project.run_vmtool("undo --yes").ok();
    assert_eq!(ok(pi.bash("echo made | tee d")), "made\n");
    project.run_vmtool("undo --yes --fork try").ok();
    assert!(ok(pi.bash("test ! -e d")).contains("[vmtool: The user put the files back"));
}

#[test]
fn a_conversation_leaves_its_fork_only_if_the_user_agrees() {
    let project = project();
    let mut first = start_in_fork(&project, "try");
    first.prompt("hello");
    first.quit();
    let mut pi = Pi::start(&project, &setting("VMTOOL_BIN"), &["pi", "--continue"]);
    assert_fails(pi.bash("touch by-model"), "quit and run: vmtool pi --fork=try --session ");
    assert_fails(pi.step(json!({"bang": "touch by-user", "selects": "No"})), "worked in the fork try");
    assert_eq!(project.host("ls -A"), "");
    ok(pi.step(json!({"bang": "touch by-user", "selects": "Yes"})));
    ok(pi.bash("touch by-model"));
    assert_eq!((pi.questions().len(), project.host("ls -m")), (3, "by-model, by-user\n".to_owned()));
    pi.quit();
}

mod slow {
    use super::*;

    #[test]
    fn four_sessions_change_one_project_at_once_and_all_four_merge() {
        let project = repository();
        // Each Pi reads the address of its own model from one shared file, so they start one after another.
        let mut sessions = [1, 2, 3, 4].map(|number| (number, start_in_fork(&project, &format!("agent{number}"))));
        std::thread::scope(|scope| {
            for (number, pi) in &mut sessions {
                scope.spawn(move || {
                    let edits =
                        json!([{"oldText": format!("\n{number}0\n"), "newText": format!("\nagent {number}\n")}]);
                    ok(pi.tool("edit", json!({"path": "shared", "edits": edits})));
                    ok(pi.tool("write", json!({"path": format!("src/{number}"), "content": format!("{number}\n")})));
                    ok(pi.bash(&format!("git add .; git commit -qm 'by {number}'")));
                    let seen = ok(pi.bash("grep agent shared; ls src; git log --all --format=%s"));
                    assert_eq!(seen, format!("agent {number}\n{number}\nby {number}\none\n"));
                });
            }
        });
        assert_eq!(project.host("git status --short; git log --all --format=%s"), "one\n");
        for (_, mut pi) in sessions {
            review(&mut pi, &["Merge all"]);
            pi.quit();
        }
        assert_eq!(project.read("shared"), project.host("seq 40 | sed 's/^\\(.\\)0$/agent \\1/'"));
        assert_eq!(project.host("cat src/*; git fsck --no-dangling; git log --format=%s"), "1\n2\n3\n4\none\n");
        assert_eq!(project.host("git log --all --format=%s | sort"), "by 1\nby 2\nby 3\nby 4\none\n");
    }
}
