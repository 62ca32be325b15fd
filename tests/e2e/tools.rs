//! `vmtool tool`, and what the tools do with paths and with each other. Their texts are compared with Pi's elsewhere.

use serde_json::{Value, json};
use vmtool_tests::{Outcome, Project, SharedSession, run, shared_vm};

/// Runs `vmtool tool` in the session's VM.
fn tool(project: &Project, session: &SharedSession, name: &str, arguments: Value, options: &[&str]) -> Outcome {
    run(project.vmtool(&["tool", name, &arguments.to_string(), "--session", session.id()]).args(options))
}

#[test]
fn the_command_prints_the_text_of_each_file_tool() {
    let (project, session) = shared_vm();
    for (name, arguments, expected) in [
        ("write", json!({"path": "a/b.txt", "content": "two\n"}), "Successfully wrote to a/b.txt\n"),
        ("read", json!({"path": "a/b.txt"}), "two\n"),
        ("grep", json!({"pattern": "tw"}), "a/b.txt:1: two\n"),
        ("find", json!({"pattern": "*.txt"}), "a/b.txt\n"),
        ("ls", json!({}), "a/\n"),
    ] {
        assert_eq!(tool(&project, &session, name, arguments, &[]).ok(), expected);
    }
}

#[test]
fn the_command_prints_the_whole_result_as_json() {
    let (project, session) = shared_vm();
    project.write("a/b.txt", "one\n");
    let arguments = json!({"path": "a/b.txt", "oldText": "one", "newText": "two"});
    let edited: Value = serde_json::from_str(&tool(&project, &session, "edit", arguments, &["--json"]).ok()).unwrap();
    assert_eq!((&edited["details"]["diff"], &edited["isError"]), (&json!("-1 one\n+1 two"), &json!(false)));
    assert_eq!(project.read("a/b.txt"), "two\n");
}

#[test]
fn the_command_exits_by_the_result() {
    let (project, session) = shared_vm();
    let missing = tool(&project, &session, "read", json!({"path": "nope"}), &[]);
    assert_eq!(
        (missing.code, &*missing.stdout),
        (Some(1), "ENOENT: no such file or directory, access '/workspace/nope'\n")
    );
    let failed = tool(&project, &session, "bash", json!({"command": "echo out; exit 3"}), &[]);
    assert_eq!((failed.code, &*failed.stdout), (Some(3), "out\n\n\nCommand exited with code 3\n"));
    let late = tool(&project, &session, "bash", json!({"command": "sleep 600"}), &["--timeout", "1"]);
    assert_eq!((late.code, &*late.stdout), (Some(124), "Command timed out after 1 seconds\n"));
}

#[test]
fn long_output_is_kept_whole_in_a_file_in_the_guest() {
    let (project, mut session) = shared_vm();
    let long = tool(&project, &session, "bash", json!({"command": "seq 5000"}), &[]).ok();
    let log = long.rsplit_once("Full output: ").unwrap().1.trim_end().trim_end_matches(']');
    assert_eq!(session.sh(&format!("wc -l < {log}")), "5000\n");
}

#[test]
fn paths_name_the_workspace_or_the_guests_own_files() {
    let mut project = Project::default();
    project.write("src/a.ts", "inside");
    project.write(project.outside("x"), "host only");
    project.write(project.outside("project2/x"), "host only");
    project.write(project.outside("home/.ssh/id_rsa"), "host only");
    let real = project.workspace.clone();
    let link = project.outside("link");
    std::os::unix::fs::symlink(&real, &link).unwrap();
    project.env.insert("PWD".into(), link.to_str().unwrap().into());
    project.workspace = link.clone();

    let mut session = project.serve(&[]);
    let (real, link) = (real.display(), link.display());
    for path in
        ["src/a.ts", "@src/a.ts", "/workspace/src/a.ts", &format!("{real}/src/a.ts"), &format!("{link}/src/a.ts")]
    {
        assert_eq!(session.text("read", json!({"path": path})), "inside", "{path}");
    }
    for path in ["../x", "~/.ssh/id_rsa", &format!("{real}/../x"), &format!("{real}2/x")] {
        assert!(session.text("read", json!({"path": path})).starts_with("ENOENT"), "{path}");
    }
    assert_eq!(session.text("ls", json!({"path": ""})), "src/");
    assert_ne!(session.text("read", json!({"path": "/etc/passwd"})), std::fs::read_to_string("/etc/passwd").unwrap());
    assert!(session.text("write", json!({"path": "/etc/passwd", "content": ""})).starts_with("EACCES"));
    session.call("write", json!({"path": "~/.ssh/id_rsa", "content": "guest"}));
    assert_eq!(session.sh(&format!("cat ~/.ssh/id_rsa {real}/src/a.ts")), "guestinside");
    assert_eq!(project.read(project.outside("home/.ssh/id_rsa")), "host only");
}

#[test]
fn edits_of_one_file_by_any_name_lose_nothing_and_keep_bytes_that_are_not_utf8() {
    let (project, mut session) = shared_vm();
    project.host("{ printf 'caf\\xe9\\r\\n'; seq -f 'old%g.' 30 | sed 's/$/\\r/'; } > f; ln f hard; ln -s f soft");
    let edit = |line: usize| {
        let path = ["f", "hard", "soft"][line % 3];
        json!({"path": path, "edits": [{"oldText": format!("old{line}."), "newText": format!("new{line}.")}]})
    };
    let calls: Vec<_> = (1..=30).map(|line| session.begin("edit", edit(line))).collect();
    for call in calls {
        assert_eq!(session.finish(call)["result"]["isError"], false);
    }
    project.host("{ printf 'caf\\xe9\\r\\n'; seq -f 'new%g.' 30 | sed 's/$/\\r/'; } | cmp - f");
}

#[test]
fn searches_honour_ignore_files_from_outside_the_workspace() {
    let project = Project::default();
    project.host("git init -q .; for f in kept above global; do echo needle > $f.txt; done");
    project.write(project.outside(".ignore"), "above.txt\n");
    project.write(project.outside("home/.config/git/ignore"), "global.txt\n");
    let mut session = project.serve(&[]);
    assert_eq!(session.text("grep", json!({"pattern": "needle"})), "kept.txt:1: needle");
    assert_eq!(session.text("find", json!({"pattern": "*.txt"})), "kept.txt");
}

#[test]
fn an_exposed_path_is_a_read_only_copy_and_nothing_beside_it_is() {
    let project = Project::default();
    project.write(project.outside("skill/SKILL.md"), "how");
    project.write(project.outside("secret"), "host only");
    project.host("cd ../skill; touch .env .env.local; mkdir bin; printf '#!/bin/sh\\necho ran' > bin/go; chmod +x bin/go; ln -s ../secret leak; ln -s ../secret ../project/planted");
    let skill = project.outside("skill");
    let planted = project.workspace.join("planted");
    let mut session = project.serve(&[]);
    session.call("expose", json!({"paths": [skill, planted, project.outside("home")]}));
    assert_eq!(session.text("read", json!({"path": skill.join("SKILL.md")})), "how");
    let skill = skill.display();
    assert_eq!(
        session.sh(&format!(
            "cd {skill}; bin/go; ls -A; not cat ../secret ../project/planted 2>/dev/null; ! test -w SKILL.md"
        )),
        "ran\nSKILL.md\nbin\n"
    );
    assert_eq!(session.sh(&format!("cat {skill}/../secret {skill}/../home/.config/vmtool/* 2>/dev/null || true")), "");
}
