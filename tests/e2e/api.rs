//! Processes, files and history through the Rust interface, on this machine and through `--remote`, and the command
//! line's `--cwd` and `--user`. The tests of the Python package cover the same methods in more detail.

use std::time::Duration;

use serde_json::json;
use vmtool::{Command, EntryKind, ErrorKind, Session, Stream};
use vmtool_tests::{Project, RemoteMachine, run, setting, shared_vm, wait_until};

fn processes_work(session: &Session) {
    let command = Command::shell("echo $PWD $PLAIN $SOME_API_KEY; id -u >&2; exit 124");
    let command = command.cwd("/tmp").env("PLAIN", "kept").env("SOME_API_KEY", "made-up").user("root");
    let output = session.run(&command).unwrap();
    assert_eq!((&*output.stdout, &*output.stderr), (&b"/tmp kept\n"[..], &b"0\n"[..]));
    assert_eq!((output.exit.code, output.exit.timed_out), (Some(124), false));
    assert!(output.exit.notes.concat().contains("SOME_API_KEY"), "{output:?}");
    let late = session.run(&Command::new(["sleep", "600"]).timeout(Duration::from_millis(200))).unwrap().exit;
    assert_eq!((late.code, late.timed_out), (None, true));

    let cat = session.spawn(&Command::new(["cat"]).stdin());
    assert!(cat.write_stdin(b"\xff").unwrap());
    assert_eq!(cat.read(), Some((Stream::Stdout, vec![0xff])));
    assert!(cat.signal(15).unwrap());
    assert_eq!(cat.wait().unwrap().exit.code, Some(143));
    assert_eq!(session.run(&Command::shell("stty size").terminal(5, 70)).unwrap().stdout, b"5 70\r\n");
}

fn files_work(session: &Session) {
    let (files, content) = (session.files(), Vec::from_iter((0..6 << 20).map(|index| (index % 251) as u8)));
    files.write("folder/binary", &*content).unwrap();
    let (mut archive, mut copy) = (Vec::new(), Vec::new());
    assert!(files.read_folder("folder", &mut archive).unwrap().is_empty());
    files.write_folder("/tmp/copy", &*archive).unwrap();
    files.read("/tmp/copy/binary", &mut copy).unwrap();
    assert!(copy == content);
    assert_eq!(files.list(".").unwrap()[0].kind, EntryKind::Folder);

    files.as_user("root").make_folder("/tmp/roots").unwrap();
    assert_eq!(files.read("absent", Vec::new()).unwrap_err().kind(), ErrorKind::NotFound);
    assert_eq!(files.read("folder", Vec::new()).unwrap_err().kind(), ErrorKind::IsAFolder);
    assert_eq!(files.write("/tmp/roots/file", &*content).unwrap_err().kind(), ErrorKind::PermissionDenied);
}

fn history_works(session: &Session) {
    let removal = session.run(&Command::shell("rm -r folder")).unwrap().exit.call;
    assert!(session.diff(Some(&removal)).unwrap()["files"].to_string().contains("folder/binary"));
    assert_eq!(session.undo(None).unwrap()["calls"], json!([removal]));
    assert_eq!(session.files().stat("folder/binary").unwrap().size, 6 << 20);
    assert!(session.log().unwrap().iter().any(|event| event["tool"] == "writeFolder"));

    session.create_fork("empty", None).unwrap();
    assert_eq!(session.list_forks().unwrap()["forks"][0]["name"], "empty");
    assert_eq!(session.diff_fork("empty").unwrap()["files"], json!([]));
    session.remove_fork("empty", false).unwrap();
    assert_eq!(session.merge_fork("empty").unwrap_err().kind(), ErrorKind::NotFound);
}

fn everything_works_in_a_temporary_workspace(options: &[&str]) {
    let session = Session::start_temporary(options).unwrap();
    processes_work(&session);
    files_work(&session);
    history_works(&session);
    assert_eq!(session.request("initialize", json!({"protocolVersion": 2})).unwrap()["protocolVersion"], 2);
    for method in ["run", "bash"] {
        let refused = session.request(method, json!({"command": "true", "directory": "/"})).unwrap_err();
        assert!(refused.to_string().contains("no parameter `directory`"), "{refused}");
    }
    let workspace = session.request("info", json!({})).unwrap()["hostWorkspace"].as_str().unwrap().to_owned();
    assert!(std::fs::exists(&workspace).unwrap());
    session.stop().unwrap();
    wait_until("the workspace has gone", 60, || !std::fs::exists(&workspace).unwrap());
}

#[test]
fn the_rust_interface_works() {
    everything_works_in_a_temporary_workspace(&["--backend", &setting("VMTOOL_TEST_BACKEND")]);
}

#[test]
fn the_rust_interface_and_exec_work_through_remote() {
    let project = Project::default();
    let remote = RemoteMachine::start(&project, "");
    everything_works_in_a_temporary_workspace(&["--remote", &remote.command]);
    let outcome = project.exec(&["--cwd", "/etc", "--user", "root"], r"echo $PWD $UID; printf '\033[1mbold' >&2");
    assert_eq!((outcome.code, &*outcome.stdout, &*outcome.stderr), (Some(0), "/etc 0\n", "\x1b[1mbold"));
}

#[test]
fn exec_takes_a_folder_and_a_user() {
    let (project, session) = shared_vm();
    project.write("in ner/file", "");
    let options = ["--cwd", "in ner", "--user", "root"];
    assert_eq!(session.exec(&options, "echo * $UID $USER").ok(), "file 0 root\n");
    assert_eq!(run(project.vmtool(&["exec"]).args(options).args(["ls", "--", "file"])).ok(), "file\n");
    session.exec(&["--cwd", "absent"], "true").refused("absent");
    session.exec(&["--user", "nobody-here"], "true").refused("no user nobody-here");
}

#[test]
fn in_version_1_an_unknown_parameter_gets_one_notice() {
    let project = Project::default();
    let mut session = project.serve(&[]);
    for _ in 0..2 {
        assert_eq!(session.call("exec", json!({"command": "true", "cwd": "/"}))["exitCode"], 0);
    }
    session.notices.retain(|notice| notice.contains("parameter"));
    assert_eq!(session.notices, ["exec has no parameter `cwd`, so it was ignored"]);
}
