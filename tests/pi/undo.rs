//! Receipts, undo and rewinding, as Pi's user and model see them.

use serde_json::json;
use vmtool_tests::{Project, wait_until};

use crate::driver::{Pi, ok, project, source};

#[test]
fn going_back_in_the_conversation_offers_to_take_the_files_along() {
    let project = project();
    project.write("f", "zero\n");
    let mut pi = Pi::sandboxed(&project, &["-e", &source("tests/pi/rewind.mjs")]);
    ok(pi.bash("echo one > f"));
    ok(pi.bash("echo two > f; echo {} > package.json"));
    ok(pi.tool("write", json!({"path": "f", "content": "three\n"})));
    commands_get_receipts_and_a_plain_write_does_not(&mut pi);
    diff_shows_the_last_call_and_undo_asks_before_it_reverses_it(&project, &mut pi);
    moving_in_the_session_tree_restores_files_if_the_user_agrees(&project, &mut pi);
    pi.quit();
}

fn commands_get_receipts_and_a_plain_write_does_not(pi: &mut Pi) {
    let receipt = "vmtool: created package.json; changed f. Your machine may run: package.json".to_owned();
    wait_until("the receipt is shown", 60, || pi.notices().contains(&receipt));
    assert_eq!(pi.notices().iter().filter(|notice| *notice == "vmtool: changed f").count(), 1);
}

fn diff_shows_the_last_call_and_undo_asks_before_it_reverses_it(project: &Project, pi: &mut Pi) {
    pi.prompt("/vmtool diff");
    let diff = pi.notices().pop().unwrap();
    assert!(diff.contains("-two") && diff.contains("+three"), "{diff}");
    pi.prompt("/vmtool undo");
    assert_eq!(project.read("f"), "three\n");
    pi.step(json!({"prompt": "/vmtool undo", "confirms": true}));
    assert_eq!(project.read("f"), "two\n");
    assert_eq!(count_undo_notes(pi), 1);
}

/// Returns how many notes about an undo the model gets with the next prompt.
fn count_undo_notes(pi: &mut Pi) -> usize {
    pi.prompt("what now?");
    pi.seen()["model"]["userMessages"].to_string().matches("[vmtool: The user put the files back").count()
}

fn moving_in_the_session_tree_restores_files_if_the_user_agrees(project: &Project, pi: &mut Pi) {
    let messages = pi.rpc(json!({"type": "get_fork_messages"}))["messages"].clone();
    let [first, second, third] = [0, 1, 2].map(|at| messages[at]["entryId"].as_str().unwrap().to_owned());

    pi.prompt(&format!("/go-to {second}"));
    assert_eq!((project.read("f"), count_undo_notes(pi)), ("two\n".to_owned(), 0));
    pi.step(json!({"prompt": format!("/go-to {second}"), "confirms": true}));
    assert_eq!((project.host("ls -m; cat f"), count_undo_notes(pi)), ("f\none\n".to_owned(), 1));
    // Forwards again, into the branch that was left.
    pi.step(json!({"prompt": format!("/go-to {third}"), "confirms": true}));
    assert_eq!(project.host("ls -m; cat f"), "f, package.json\ntwo\n");

    pi.step(json!({"rpc": {"type": "fork", "entryId": first}, "confirms": true}));
    assert_eq!((project.host("ls -m; cat f"), count_undo_notes(pi)), ("f\nzero\n".to_owned(), 1));
    assert_eq!(ok(pi.bash("cat f")), "zero\n");
}
