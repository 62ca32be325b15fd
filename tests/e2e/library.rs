//! The Rust interface.

use serde_json::json;
use vmtool_tests::{Project, binary_folder, run, setting};

#[test]
fn the_example_runs_and_leaves_nothing() {
    let mut project = Project::default();
    project.write("inner/file", "");
    let binaries = binary_folder();
    let example = |project: &Project, arguments: &[&str]| {
        run(project.command(binaries.join("example").to_str().unwrap()).args(arguments))
    };
    assert!(example(&project, &[]).stderr.contains("vmtool was not found"));
    project.env.insert("PATH".into(), format!("{}:{}", binaries.display(), setting("PATH")));
    assert_eq!(example(&project, &["inner"]).ok(), "file\nuname -n gave \"vmtool\\n\", and exit code Some(0)\n");
    assert_eq!(project.leftovers(), "");
    assert!(example(&project, &["inner", "--cpus", "0"]).stderr.contains("from 1 to 64"));
}

#[test]
fn threads_share_a_session_and_failures_are_told_apart() {
    let project = Project::default();
    project.write("dot.gif", "GIF89a..");
    project.write(".vmtool.toml", "cpus = 3");
    let session =
        vmtool::Session::start(&project.workspace, &["--backend", &setting("VMTOOL_TEST_BACKEND"), "--no-undo"])
            .unwrap();
    calls_from_two_threads_overlap(&session);
    an_image_is_returned_as_bytes(&session);
    a_failed_tool_is_a_result_and_a_bad_call_an_error(&session);
    assert!(session.take_notices().concat().contains("is not approved"));
    session.stop().unwrap();
}

fn calls_from_two_threads_overlap(session: &vmtool::Session) {
    std::thread::scope(|scope| {
        let waiting =
            scope.spawn(|| session.call("bash", json!({"command": "until test -e go; do sleep 0.1; done; exit 3"})));
        session.call("write", json!({"path": "go", "content": ""})).unwrap();
        let result = waiting.join().unwrap().unwrap();
        assert_eq!((result.is_error, result.exit_code), (true, Some(3)));
    });
}

fn an_image_is_returned_as_bytes(session: &vmtool::Session) {
    assert_eq!(
        session.call("read", json!({"path": "dot.gif"})).unwrap().image,
        Some(("image/gif".into(), b"GIF89a..".to_vec()))
    );
}

fn a_failed_tool_is_a_result_and_a_bad_call_an_error(session: &vmtool::Session) {
    assert!(session.call("read", json!({"path": "absent"})).unwrap().is_error);
    for (tool, arguments, cause) in [
        ("read", json!({}), "missing field"),
        ("approve", json!({"paths": []}), "there is no tool"),
        ("write", json!({"path": "a", "content": "x".repeat(64 << 20)}), "longer than 64 MiB"),
    ] {
        assert!(session.call(tool, arguments).unwrap_err().to_string().contains(cause));
    }
}
