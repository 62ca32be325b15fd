//! A secret file whose content git has is an ordinary file. Once the user changes it, the guest sees git's version.

use serde_json::json;
use vmtool_tests::{Project, RemoteMachine, Session, shared_vm};

/// Creates a packed repository whose branches `main` and `other` differ in `.env.test` and in a symlink.
const REPOSITORY: &str = "git init -qb main; echo A=main > .env.test; echo 1 > f; ln -s f .env.link; git add .; git commit -qm one
    git switch -qc other; echo A=other > .env.test; git rm -q .env.link; git commit -qam two; git switch -q main; git gc -q";

/// Runs a script that must succeed, and returns its output with its notes.
#[track_caller]
pub fn output_and_notes(session: &mut Session, script: &str) -> String {
    let result = session.call("bash", json!({"command": format!("set -e\n{script}")}));
    let text = result["content"][0]["text"].as_str().unwrap();
    assert!(result["isError"] == false, "{script}\n{text}");
    text.to_owned()
}

#[test]
fn git_works_across_an_unchanged_secret_as_on_the_host() {
    let (project, mut session) = shared_vm();
    let script =
        "git switch -q other; cat .env.test; git switch -q main; echo B=1 >> .env.test; git diff --stat; git stash -q
        git merge -q other; cat .env.test; git reset -q --hard HEAD~; git stash pop -q; git commit -qam three
        git checkout -q other -- .env.test; git status --short; cat .env.test";
    project.host(&format!("mkdir guest host; (cd guest; {REPOSITORY}); cd host; {REPOSITORY}"));
    assert_eq!(session.allowed(&format!("cd guest; {script}")), project.host(&format!("cd host; {script}")));
}

#[test]
fn the_users_change_stays_hidden_and_intact_while_git_works() {
    let project = Project::default();
    project.set_git_user();
    project.host(REPOSITORY);
    let mut session = project.serve(&[]);
    assert_eq!(session.allowed("cat .env.test"), "A=main\n");
    // The first change keeps the size of the committed file, and the second replaces the file.
    let changes = ["echo A=mine > .env.test", "sed -i s/mine/mine-and-longer/ .env.test"];
    for (number, change) in changes.into_iter().enumerate() {
        project.host(change);
        let mine = project.read(".env.test");
        let seen = output_and_notes(&mut session, "git status --short; git diff; cat .env.test");
        assert!(seen.starts_with("A=main\n"), "{seen}");
        assert_eq!(seen.contains("[vmtool: rule uncommitted applies to .env.test: "), number == 0, "{seen}");
        let work = "echo 2 >> f; git commit -qam x; echo 3 >> f; git stash -q; git stash pop -q; git add -A; git reset -q --hard
            cp .env.test /tmp/committed-copy; git show HEAD:.env.test | cmp - /tmp/committed-copy; git status --short";
        assert_eq!(session.allowed(work), "");
        session.denied(
            "secret",
            &["echo x > .env.test", "rm -f .env.test", "git mv .env.test x", "sed -i s/A/B/ .env.test"],
        );
        assert_eq!((project.read(".env.test"), project.host("git status --short")), (mine, " M .env.test\n".into()));
    }
    the_guest_follows_a_switch_that_cannot_replace_the_file(&project, &mut session);

    project.host("git commit -qam mine");
    assert_eq!(session.allowed("cat .env.test; git switch -q main; git status --short"), "A=mine-and-longer\n");
}

fn the_guest_follows_a_switch_that_cannot_replace_the_file(project: &Project, session: &mut Session) {
    session.denied("secret", &["git switch -q other; false"]);
    assert_eq!(session.allowed("git branch --show-current; git status --short; cat .env.test"), "other\nA=other\n");
    assert_eq!(project.host("git status --short; cat .env.test"), " M .env.test\nA=mine-and-longer\n");
}

#[test]
fn a_change_during_the_session_is_hidden_even_from_a_file_that_is_open() {
    let (project, mut session) = shared_vm();
    project.host(&format!("{REPOSITORY}; echo go > .git/info/exclude; touch -d yesterday .env.test; git status"));
    assert_eq!(session.allowed("cat .env.test"), "A=main\n");
    let reader = "exec 3< .env.test; echo ready; until [ -e go ]; do sleep .1; done; cat <&3; dd if=.env.test iflag=direct status=none";
    let holder = session.begin_until_ready(reader);
    project.host("echo B=made-up-secret >> .env.test; touch go");
    session.finish(holder);
    assert_eq!(session.output(holder), "ready\nA=main\nA=main\n");
    // Without a refresh of the index, git leaves the file alone only if it has the times that the index has.
    output_and_notes(&mut session, "git reset -q --hard");

    session.allowed("git rm -q --cached .env.test");
    session.denied("secret", &["cat .env.test"]);
    session.sh("git reset -q");
    assert_eq!(session.allowed("git status --short; cat .env.test"), "A=main\n");
    assert_eq!(project.host("git status --short; cat .env.test"), " M .env.test\nA=main\nB=made-up-secret\n");
}

#[test]
fn a_change_from_before_the_session_is_hidden_in_a_linked_worktree() {
    let mut project = Project::default();
    project.set_git_user();
    project.configure("[guard]\ndeny-read = ['denied']\n");
    project.host(&format!("echo x > denied; {REPOSITORY}; git worktree add -q ../linked other"));
    project.workspace = project.outside("linked");
    project.host("touch -d yesterday denied; git status; echo B=made-up-secret >> .env.test");
    let mut session = project.serve(&[]);
    let seen = output_and_notes(
        &mut session,
        "echo 2 > f; git commit -qam x; git show --format= --name-status; cat .env.test",
    );
    assert!(seen.starts_with("M\tf\nA=other\n") && seen.contains("rule uncommitted"), "{seen}");
    session.denied("deny-read", &["cat denied"]);
    assert_eq!(project.host("git status --short"), " M .env.test\n");
}

#[test]
fn a_transfer_sends_a_committed_secret_but_no_stand_in() {
    let project = Project::default();
    let remote = RemoteMachine::start(&project, "[guard]\nmask = ['settings']");
    project.set_git_user();
    project.host(&format!("echo A=1 > changed.env; {REPOSITORY}; echo A=2 | tee changed.env settings"));
    let upload = project.run_vmtool("upload");
    assert!(upload.stderr.contains("changed.env: rule secret\n  settings: rule secret"), "{upload:?}");
    assert_eq!(remote.project.host("ls; cat .env.test"), "f\nA=main\n");
}
