//! The sandbox stays on: when a session is resumed, in a Pi that another extension starts, and in other versions of Pi.

use serde_json::json;
use vmtool_tests::{Terminal, setting, wait_until};

use crate::driver::{BOOT_ID, Pi, assert_fails, assert_in_guest, machine, model, ok, project, source, text};

#[test]
fn pi_commits_is_undone_quits_and_is_resumed_by_pasting_what_it_printed() {
    let mut project = project();
    project.env.remove("VMTOOL_BIN");
    project.env.insert("API_TOKEN".into(), "made-up-token".into());
    project.set_git_user();
    project.host("git init -q -b main; echo 1 > f; git add f; git commit -qm first");
    let commit =
        "echo 2 >> f; git commit -qam second; head -c 40M /dev/zero > ~/large; echo kept > ~/note; echo committed";
    let mut model = model(&project, json!([{"tool": "bash", "args": {"command": commit}}]));
    let terminal = Terminal::open(&project);
    terminal.enter("vmtool pi --keep k --env \"WORDS=it's two\" go");
    terminal.wait_for("Saw: committed");

    project.host("git branch mine; git gc -q");
    terminal.enter("/vmtool undo");
    terminal.wait_for("Undo these changes?");
    terminal.press("Enter");
    terminal.wait_for("Undone: changed f");
    let state = "git fsck --strict; git status -s; git log --format=%s main; git log -1 --format=%s mine";
    assert_eq!(project.host(state), "first\nsecond\n");

    terminal.enter("/quit");
    terminal.wait_for_prompt("host>");
    let screen = terminal.screen();
    let printed = screen.trim_end().lines().rev().nth(1).unwrap();
    assert!(!screen.contains("\npi --"), "{screen}");

    let look = format!("{BOOT_ID} > seen; echo \"[$API_TOKEN] $WORDS $(cat ~/note) $(stat -c %s ~/large)\"");
    model.call("queue", json!({"calls": [{"tool": "bash", "args": {"command": look}}]}));
    terminal.clear();
    terminal.enter(&format!("cd /; {printed}"));
    terminal.wait_for(&format!("vmtool: {}", machine()));
    terminal.enter("go on");
    terminal.wait_for("Saw: [] it's two kept 41943040");
    assert_in_guest(&project.read("seen"));
    assert!(model.call("seen", json!({}))["model"]["userMessages"].to_string().contains("The user put the files back"));
    assert!(!terminal.screen().contains("last ran with") && !terminal.screen().contains("may be missing"));
    terminal.enter("/quit");
    terminal.wait_for_prompt("host>");
    assert_eq!(project.host(&format!("rm seen; {state}")), "first\nsecond\n");
}

#[test]
fn a_session_that_is_continued_with_other_options_says_so() {
    let project = project();
    let start = |options: &[&str]| Pi::start(&project, &setting("VMTOOL_BIN"), &[&["pi"], options].concat());
    let mut first = start(&["--read-only", "--env", "KEY=made-up-value"]);
    first.prompt("hello");
    assert!(!project.read(first.session_file()).contains("made-up-value"));
    first.quit();
    let mut second = start(&["--continue"]);
    let wanted = "this session last ran with the options --env=KEY --read-only, and now has no options";
    wait_until("the user is told", 60, || second.notices().iter().any(|notice| notice.contains(wanted)));
}

#[test]
fn a_pi_that_an_extension_starts_is_sandboxed_too() {
    let mut project = project();
    project.env.insert("NODE_OPTIONS".into(), "--no-deprecation".into());
    let arguments = ["pi", "-e", &source("tests/pi/subagent.mjs")];
    let mut pi = Pi::start(&project, &setting("VMTOOL_BIN"), &arguments);
    pi.queue(
        json!([{"tool": "bash", "args": {"command": format!("{BOOT_ID} > seen; echo \"$NODE_OPTIONS\" > options")}}]),
    );
    pi.prompt("/subagent");
    assert_in_guest(&project.read("seen"));
    assert_eq!(project.read("options"), "--no-deprecation\n");
}

#[test]
fn a_pi_that_is_too_old_has_every_call_blocked() {
    let mut project = project();
    // Pi takes its version from the package in this folder.
    project.host(
        "package=$(dirname $(readlink -f $(command -v pi)))/../..; mkdir ../old; ln -s $package/* ../old; rm ../old/package.json
         sed 's/\"version\": \".*\"/\"version\": \"0.85.9\"/' $package/package.json > ../old/package.json",
    );
    project.env.insert("PI_PACKAGE_DIR".into(), project.outside("old").display().to_string());
    let mut pi = Pi::sandboxed(&project, &[]);
    assert_fails(pi.bash("touch ran"), "Pi 0.85.9 is too old to be sandboxed");
    assert!(text(&pi.bang("touch ran")).contains("pi update"));
    assert_eq!(project.host("ls"), "");
}

#[test]
fn a_built_in_tool_that_runs_on_the_host_is_named() {
    let project = project();
    let mut pi = Pi::sandboxed(&project, &["--tools", "read,powershell"]);
    let is_warning = |notice: &String| {
        notice.contains("built-in tools of Pi, so they run on the host") && notice.ends_with(": powershell")
    };
    wait_until("the user is told", 60, || pi.notices().iter().any(is_warning));
}

#[test]
fn a_bare_undo_means_this_sessions_last_call_and_names_what_goes_with_it() {
    let project = project();
    let mut pi = Pi::sandboxed(&project, &[]);
    ok(pi.bash("touch own"));
    project.exec(&[], "touch foreign").ok();
    pi.step(json!({"prompt": "/vmtool undo", "confirms": true}));
    assert!(pi.notices().iter().any(|notice| notice.contains("This also takes back 1 later call of another session")));
    assert_eq!(project.host("ls"), "");
    pi.quit();
}

mod slow {
    use super::*;

    #[test]
    fn quitting_just_after_a_large_write_loses_nothing() {
        let project = project();
        let mut pi = Pi::start(&project, &setting("VMTOOL_BIN"), &["pi", "--keep", "k"]);
        ok(pi.bash("head -c 600M /dev/zero > ~/large; echo note > ~/note"));
        // To act like a host that is slow to write, stop the VM for longer than an ordinary shutdown takes.
        let vm = vmtool_tests::find_helper(pi.pid, "__vmm").unwrap();
        project.host(&format!("kill -STOP -- -{vm}; (sleep 6; kill -CONT -- -{vm} || true) &> /dev/null &"));
        pi.quit();
        let next = project.exec(&["--keep", "k"], "cat ~/note; stat -c %s ~/large");
        assert_eq!((&*next.stdout, &*next.stderr), ("note\n629145600\n", ""));
    }
}
