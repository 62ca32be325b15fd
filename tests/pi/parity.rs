//! Pi with the extension must give the same result as native Pi for each case in `cases/`.

use serde_json::{Value, json};
use vmtool_tests::{Project, run};

use crate::driver::{ALL_TOOLS, Pi, project, set_pi_settings, source};

/// Runs a file of cases, in order, in a new fixture, and returns the id and result of each. A last row, called `model`,
/// holds what the model was sent.
fn results(name: &str, settings: &Value, start: impl Fn(&Project) -> Pi) -> Vec<(String, Value)> {
    let project = project();
    set_pi_settings(&project, settings.clone());
    run(project.command("bash").args([&source("tests/pi/make-fixture"), "."])).ok();
    let cases = std::fs::read(source(&format!("tests/pi/cases/{name}.json"))).unwrap();
    let mut pi = start(&project);
    let mut results = Vec::new();
    for mut case in serde_json::from_slice::<Vec<Value>>(&cases).unwrap() {
        case["stable"] = true.into();
        let result = pi.step(case.clone());
        results
            .push((case["id"].as_str().unwrap().to_owned(), json!({"expected": case["expectError"], "got": result})));
    }
    results.push(("model".to_owned(), pi.seen()["stableModel"].take()));
    pi.quit();
    results
}

/// Changes native Pi's result into the one that is expected with the extension.
fn apply_deliberate_difference(id: &str, native: &mut Value) {
    match id {
        "edit-latin1" => {
            let content = &mut native["got"]["files"]["edit/latin1.txt"]["latin1"];
            assert_eq!(content, "caf\u{ef}\u{bf}\u{bd}\nchanged\n", "native Pi no longer damages the file");
            *content = "caf\u{e9}\nchanged\n".into();
        }
        "model" => {
            let section = "<sandbox>\nYour tools run in a Linux VM (vmtool), not on the user's machine. \
                The project is at /workspace, and changes there are written through to the user's files. \
                The VM has the user's compilers and runtimes, or an image of their choosing, but not their other files \
                or credentials. \
                You may install what you need, with sudo if it needs root; that changes only the VM. \
                Anything you write outside /workspace is lost when the VM ends, unless the user keeps its disk. \
                The VM reaches only the hosts that the user allows, and tokens in its environment may be placeholders \
                that work in request headers. \
                Secrets such as .env files are unreadable, and files that the user's machine would run, such as git \
                hooks, are read-only or wait for their review; a [vmtool ...] note says when you meet such a rule, which only the user can \
                lift.\n</sandbox>";
            let prompt = native["systemPrompt"].as_str().unwrap();
            native["systemPrompt"] = prompt.replacen("</cwd>", &format!("</cwd>\n\n{section}"), 1).into();
        }
        _ => {}
    }
}

/// Returns the text around the first difference, since a result can have 50 KB.
fn first_difference(native: &Value, ours: &Value) -> String {
    let [native, ours] = [native, ours].map(Value::to_string);
    let same = native.chars().zip(ours.chars()).take_while(|(left, right)| left == right).count();
    let [native, ours] =
        [native, ours].map(|all| all.chars().skip(same.saturating_sub(100)).take(400).collect::<String>());
    format!("native: {native}\n  ours: {ours}")
}

fn assert_same_as_native(name: &str, settings: Value, args: &[&str]) {
    // The two run at the same time, because some cases only wait.
    let (native, ours) = std::thread::scope(|scope| {
        let native = scope.spawn(|| results(name, &settings, |project| Pi::plain(project, args)));
        let ours = results(name, &settings, |project| Pi::sandboxed(project, args));
        (native.join().unwrap(), ours)
    });
    let mut failures = Vec::new();
    for ((id, mut native), (_, ours)) in native.into_iter().zip(ours) {
        if native["expected"] != native["got"]["isError"] {
            failures.push(format!("{id} does not do in native Pi what it is meant to: {native}"));
        }
        apply_deliberate_difference(&id, &mut native);
        if native != ours {
            failures.push(format!("{id}\n{}", first_difference(&native, &ours)));
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n\n"));
}

#[test]
fn basics() {
    assert_same_as_native("basics", json!({}), &ALL_TOOLS);
}

#[test]
fn commands_concurrency_images_and_codemode() {
    assert_same_as_native("shell", json!({}), &["--tools", "read,write,edit,bash,grep,find,ls,codemode"]);
}

#[test]
fn settings_and_a_model_without_images() {
    let settings = json!({
        "shellCommandPrefix": "PREFIXED+=once", "images": {"autoResize": false}, "defaultTools": ["read", "bash", "ls"],
        "defaultModel": "blind",
    });
    assert_same_as_native("settings", settings, &[]);
}

mod slow {
    use super::*;

    #[test]
    fn file_tools() {
        assert_same_as_native("file-tools", json!({}), &ALL_TOOLS);
    }
}
