//! The question about held changes, as Pi's user and model see it.

use serde_json::json;
use vmtool_tests::{Project, Terminal, run, setting, wait_until};

use crate::driver::{Pi, model, ok, project, source};

#[test]
fn one_question_with_the_diff_settles_held_changes() {
    let project = project();
    project.write(".envrc", "host\n");
    let mut pi = Pi::sandboxed(&project, &[]);
    a_turn_ends_with_one_question_that_is_not_repeated(&project, &mut pi);
    the_command_asks_again_and_dropping_tells_the_model(&project, &mut pi);
    a_long_diff_is_shown_in_full_after_the_users_own_command(&project, &mut pi);
    a_diff_that_cannot_be_shown_cannot_be_accepted(&project, &mut pi);
    pi.quit();
}

fn wait_for_questions(pi: &mut Pi, count: usize) -> String {
    wait_until("the user is asked", 60, || pi.questions().len() >= count);
    let mut questions = pi.questions();
    assert_eq!(questions.len(), count, "{questions:?}");
    questions.pop().unwrap()
}

fn a_turn_ends_with_one_question_that_is_not_repeated(project: &Project, pi: &mut Pi) {
    let bash = |command| json!({"tool": "bash", "args": {"command": command}});
    let calls = [bash("printf 'guest\\033[2J\\n' > .envrc"), bash("sleep 1; touch .mcp.json")];
    let results = pi.step(json!({"parallel": calls, "selects": "Later"}));
    assert!(ok(results["results"][0].clone()).contains("[vmtool: held .envrc"));
    let question = wait_for_questions(pi, 1);
    for wanted in ["Accept 2 held changes?", "changed .envrc\ncreated .mcp.json", "-host", r"+guest\u{1b}[2J"] {
        assert!(question.contains(wanted), "no {wanted:?} in {question}");
    }
    pi.wait_for_footer(", 2 held");
    assert!(pi.notices().iter().any(|notice| notice.contains("Held for your review: .envrc")));

    ok(pi.step(json!({"bang": "true", "selects": "Accept"})));
    ok(pi.step(json!({"tool": "bash", "args": {"command": "sleep 1"}, "selects": "Accept"})));
    pi.prompt("/vmtool");
    assert!(pi.notices().pop().unwrap().contains("Held changes: 2"));
    assert_eq!((pi.questions().len(), project.host("ls -A; cat .envrc")), (1, ".envrc\nhost\n".to_owned()));
}

fn the_command_asks_again_and_dropping_tells_the_model(project: &Project, pi: &mut Pi) {
    pi.step(json!({"prompt": "/vmtool held", "selects": "Drop"}));
    wait_for_questions(pi, 2);
    pi.wait_for_footer("");
    assert_eq!((ok(pi.bash("cat .envrc")), project.read(".envrc")), ("host\n".to_owned(), "host\n".to_owned()));
    assert!(pi.seen()["model"]["userMessages"].to_string().contains("[vmtool: The user dropped the held changes"));
    pi.prompt("/vmtool held");
    assert_eq!(pi.notices().pop().unwrap(), "There are no held changes.");
}

fn a_long_diff_is_shown_in_full_after_the_users_own_command(project: &Project, pi: &mut Pi) {
    ok(pi.step(json!({"bang": "seq 3000 > .envrc", "selects": "Accept"})));
    assert!(wait_for_questions(pi, 3).ends_with("The whole diff is above."));
    let diff = pi.notices().into_iter().find(|notice| notice.starts_with("The diff to review:")).unwrap();
    assert!(diff.lines().count() > 3000 && diff.contains("+3000"), "{diff}");
    wait_until("the change has arrived", 60, || pi.notices().pop().unwrap().contains("vmtool undo --to"));
    assert_eq!(project.read(".envrc"), project.host("seq 3000"));
    pi.wait_for_footer("");
}

fn a_diff_that_cannot_be_shown_cannot_be_accepted(project: &Project, pi: &mut Pi) {
    ok(pi.step(json!({"bang": "seq 100000 > .mcp.json", "selects": "Accept"})));
    assert!(wait_for_questions(pi, 4).contains("too long to show here"));
    wait_until("the dialog has closed", 60, || pi.notices().pop().unwrap().contains("/vmtool held"));
    project.host("test ! -e .mcp.json");
}

#[test]
fn nothing_is_accepted_without_a_user_who_is_asked_in_the_next_session() {
    let mut project = project();
    project.env.insert("TERM".into(), "xterm".into());
    let _model = model(&project, json!([{"tool": "bash", "args": {"command": "echo guest-line > .envrc"}}]));
    let printed = run(project.command(&setting("PI_BIN")).args(["-e", &source("extension"), "-p", "go"]));
    assert!(printed.stderr.contains("vmtool: held for your review: .envrc"), "{printed:?}");
    assert_eq!(project.host("ls -A"), "");

    let terminal = Terminal::open(&project);
    terminal.enter(&format!("'{}' -e '{}'", setting("PI_BIN"), source("extension")));
    terminal.wait_for(", 1 held");
    terminal.enter("!true");
    terminal.wait_for("+guest-line");
    for key in ["Down", "Down", "Enter"] {
        terminal.press(key);
    }
    terminal.wait_for("vmtool undo --to");
    assert_eq!(project.read(".envrc"), "guest-line\n");
    terminal.press("C-d");
    terminal.assert_exit_code(0);
}
