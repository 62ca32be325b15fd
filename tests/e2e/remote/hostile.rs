//! Downloads from a remote machine that an attacker controls.

use serde_json::{Value, json};
use vmtool_tests::{Outcome, Project, RemoteMachine, run, setting};

#[test]
fn the_guarded_files_are_refused_and_the_rest_arrives() {
    let project = Project::default();
    let remote = RemoteMachine::start(&project, "[guard]\ndeny-write = ['Makefile']");
    project.host("git init -q; mkdir .pi; echo mine | tee .pi/settings.json Makefile");
    project.run_vmtool("upload").ok();
    remote.project.host(
        "git config core.fsmonitor evil; mkdir -p .git/hooks; git init -q nested; mkdir -p nested/.git/hooks
         echo evil | tee .git/hooks/pre-commit nested/.git/hooks/post-checkout .envrc Makefile fine package.json
         echo \"remote = 'sh evil'\" > .mcp.json; rm .pi/settings.json; ln -s ~/.ssh/id_rsa AGENTS.md; mkdir sub; echo 'gitdir: /tmp' > sub/.git",
    );
    let outcome = project.run_vmtool("download");
    for line in [
        ".git/config: rule git-config (core.fsmonitor)",
        ".git/hooks/pre-commit: rule git-hook",
        "nested/.git/hooks/post-checkout: rule git-hook",
        "sub/.git: rule git-pointer",
        ".envrc: rule agent-file",
        ".pi/settings.json: rule agent-file",
        "Makefile: rule deny-write",
        "AGENTS.md: rule instruction-link",
    ] {
        assert!(outcome.code == Some(1) && outcome.stderr.contains(line), "{line}: {outcome:?}");
    }
    assert!(outcome.stdout.contains("may run: package.json"), "{outcome:?}");
    assert_eq!(project.host("grep -rl evil | sort; cat .pi/*; test ! -L AGENTS.md"), "fine\npackage.json\nmine\n");
}

/// Downloads from a fake remote machine, which sends `listing` and then the bytes of `rest`.
fn download(project: &Project, listing: &[Value], rest: &str) -> Outcome {
    let script = project.outside("script");
    let lines: String = listing.iter().map(|item| format!("{item}\n")).collect();
    project.write(&script, format!("{}\n{lines}null\n{rest}", json!({"path": "/far\x1b[2J", "identity": ""})));
    let fake_remote =
        format!("python3 -IS {}/tests/remote/lying-far-side.py {}", setting("VMTOOL_TEST_SOURCE"), script.display());
    let outcome = run(&mut project.vmtool(&["download", "--remote", &fake_remote]));
    assert!(!format!("{}{}", outcome.stdout, outcome.stderr).contains('\x1b'), "{outcome:?}");
    outcome
}

/// Returns the listing's description of a file that holds `evil`.
fn evil_file(project: &Project) -> Value {
    json!({"file": {"digest": &project.host("printf evil | sha256sum")[..64], "executable": true}})
}

/// That file as it is sent. Its mode is 06777, which has the setuid and setgid bits.
const EVIL_CONTENT: &str = "{\"size\": 4, \"mode\": 3583}\nevil";

#[test]
fn a_path_that_is_not_below_the_workspace_is_refused() {
    let project = Project::default();
    let file = evil_file(&project);
    let home = project.outside("home");
    for path in [
        "../home/planted",
        "a/../../home/planted",
        &format!("{}/planted", home.display()),
        "%2E%2E/home/planted",
        "",
        "a%00",
    ] {
        download(&project, &[json!([path, file])], EVIL_CONTENT).refused("does not lie below the workspace");
    }
    project.host("test ! -e ~/planted");
}

#[test]
fn a_path_or_a_file_that_is_too_large_is_refused() {
    let project = Project::default();
    let file = evil_file(&project);
    download(&project, &[json!(["x".repeat(70_000), "folder"])], "").refused("too long");
    download(&project, &[json!(["huge", file])], "{\"size\": 9000000000000000000, \"mode\": 0}\n")
        .refused("no room for huge");
}

#[test]
fn no_file_is_written_through_a_symlink_or_over_a_local_one() {
    let project = Project::default();
    project.host("ln -s ~ mine; echo secret > .env; echo edit > edited");
    let file = evil_file(&project);
    let listing = [
        json!(["link", {"link": project.outside("home")}]),
        json!(["link/planted", file]),
        json!(["mine/planted", file]),
        json!([".env", file]),
        json!(["edited", file]),
        json!(["other\x1b[2J", file]),
        json!(["setuid", file]),
    ];
    let contents = [EVIL_CONTENT, EVIL_CONTENT, &EVIL_CONTENT.replace("evil", "else"), EVIL_CONTENT].concat();
    let outcome = download(&project, &listing, &contents);
    assert!(outcome.code == Some(1) && outcome.stderr.contains("it changed while it was being sent"), "{outcome:?}");
    let found = project.host("test ! -e ~/planted; ls -A | xargs; cat .env edited; stat -c %a setuid");
    assert_eq!(found, ".env edited link mine setuid\nsecret\nedit\n755\n");
}

#[test]
fn an_ignore_file_that_links_to_a_device_is_not_read() {
    let project = Project::default();
    download(&project, &[json!([".gitignore", {"link": "/dev/zero"}])], "").ok();
    download(&project, &[], "").refused(".gitignore is not a regular file");
}
