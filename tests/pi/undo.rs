//! Receipts, undo and rewinding, as Pi's user and model meet them.

use serde_json::json;
use vmtool_tests::wait_until;

use crate::driver::{Pi, ok, project, source};

#[test]
fn going_back_in_the_conversation_offers_to_take_the_files_along() {
    let project = project();
    project.write("f", "zero\n");
    let mut pi = Pi::sandboxed(&project, &["-e", &source("tests/pi/rewind.mjs")]);
    ok(pi.bash("echo one > f"));
    ok(pi.bash("echo two > f; echo {} > package.json"));
    ok(pi.tool("write", json!({"path": "f", "content": "three\n"})));
    let receipt = "vmtool: created package.json; changed f. Your machine may run: package.json".to_owned();
    wait_until("the receipt is shown", 60, || pi.notices().contains(&receipt));
    assert_eq!(pi.notices().iter().filter(|notice| *notice == "vmtool: changed f").count(), 1);

    pi.prompt("/vmtool diff");
    let diff = pi.notices().pop().unwrap();
    assert!(diff.contains("-two") && diff.contains("+three"), "{diff}");
    pi.prompt("/vmtool undo");
    assert_eq!(project.read("f"), "three\n");
    pi.step(json!({"prompt": "/vmtool undo", "confirms": true}));
    assert_eq!(project.read("f"), "two\n");

    let told = |pi: &mut Pi| {
        pi.prompt("what now?");
        pi.seen()["model"]["userMessages"].to_string().matches("[vmtool: The user put the files back").count()
    };
    assert_eq!(told(&mut pi), 1);
    let messages = pi.rpc(json!({"type": "get_fork_messages"}))["messages"].clone();
    let [first, second, third] = [0, 1, 2].map(|at| messages[at]["entryId"].as_str().unwrap().to_owned());

    pi.prompt(&format!("/go-to {second}"));
    assert_eq!((project.read("f"), told(&mut pi)), ("two\n".to_owned(), 0));
    pi.step(json!({"prompt": format!("/go-to {second}"), "confirms": true}));
    assert_eq!((project.host("ls -m; cat f"), told(&mut pi)), ("f\none\n".to_owned(), 1));
    // Forwards again, into the branch that was left.
    pi.step(json!({"prompt": format!("/go-to {third}"), "confirms": true}));
    assert_eq!(project.host("ls -m; cat f"), "f, package.json\ntwo\n");

    pi.step(json!({"rpc": {"type": "fork", "entryId": first}, "confirms": true}));
    assert_eq!((project.host("ls -m; cat f"), told(&mut pi)), ("f\nzero\n".to_owned(), 1));
    assert_eq!(ok(pi.bash("cat f")), "zero\n");
    pi.quit();
}
