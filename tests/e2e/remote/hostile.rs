//! A download from a far side that has been taken over.

use serde_json::{Value, json};
use vmtool_tests::{Far, Outcome, Project, run, setting};

use super::vmtool;

#[test]
fn the_guarded_files_are_refused_and_the_rest_arrives() {
    let project = Project::default();
    let far = Far::start(&project, "[guard]\ndeny-write = ['Makefile']");
    project.host("git init -q; mkdir .pi; echo mine | tee .pi/settings.json Makefile");
    vmtool(&project, "upload").ok();
    far.project.host(
        "git config core.fsmonitor evil; mkdir -p .git/hooks; git init -q nested; mkdir -p nested/.git/hooks
         echo evil | tee .git/hooks/pre-commit nested/.git/hooks/post-checkout .envrc Makefile fine package.json
         echo \"remote = 'sh evil'\" > .mcp.json; rm .pi/settings.json; ln -s ~/.ssh/id_rsa AGENTS.md; mkdir sub; echo 'gitdir: /tmp' > sub/.git",
    );
    let outcome = vmtool(&project, "download");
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

/// `rest` follows the listing.
fn download(project: &Project, listing: &[Value], rest: &str) -> Outcome {
    let (script, lines) =
        (project.outside("script"), listing.iter().map(|item| format!("{item}\n")).collect::<String>());
    project.write(&script, format!("{}\n{lines}null\n{rest}", json!({"path": "/far\x1b[2J", "identity": ""})));
    let liar =
        format!("python3 -IS {}/tests/remote/lying-far-side.py {}", setting("VMTOOL_TEST_SOURCE"), script.display());
    let outcome = run(&mut project.vmtool(&["download", "--remote", &liar]));
    assert!(!format!("{}{}", outcome.stdout, outcome.stderr).contains('\x1b'), "{outcome:?}");
    outcome
}

#[test]
fn no_lie_gets_a_file_outside_or_over_one_of_ours() {
    let project = Project::default();
    project.host("ln -s ~ mine; echo secret > .env; echo edit > edited");
    let file = json!({"file": {"digest": &project.host("printf evil | sha256sum")[..64], "executable": true}});
    let content = "{\"size\": 4, \"mode\": 3583}\nevil";
    let home = project.outside("home");
    for path in [
        "../home/planted",
        "a/../../home/planted",
        &format!("{}/planted", home.display()),
        "%2E%2E/home/planted",
        "",
        "a%00",
    ] {
        download(&project, &[json!([path, file])], content).refused("does not lie below the workspace");
    }
    download(&project, &[json!(["x".repeat(70_000), "folder"])], "").refused("too long");
    download(&project, &[json!(["huge", file])], "{\"size\": 9000000000000000000, \"mode\": 0}\n")
        .refused("no room for huge");

    let listing = [
        json!(["link", {"link": home}]),
        json!(["link/planted", file]),
        json!(["mine/planted", file]),
        json!([".env", file]),
        json!(["edited", file]),
        json!(["other\x1b[2J", file]),
        json!(["setuid", file]),
    ];
    let outcome = download(&project, &listing, &[content, content, &content.replace("evil", "else"), content].concat());
    assert!(outcome.code == Some(1) && outcome.stderr.contains("it changed while it was being sent"), "{outcome:?}");
    let found = project.host("test ! -e ~/planted; ls -A | xargs; cat .env edited; stat -c %a setuid");
    assert_eq!(found, ".env edited link mine setuid\nsecret\nedit\n755\n");

    download(&project, &[json!([".gitignore", {"link": "/dev/zero"}])], "").ok();
    download(&project, &[], "").refused(".gitignore is no plain file");
}
