//! Every tool and `!` runs in the guest, and gets nothing of the host's that it should not.

use std::path::Path;

use serde_json::json;
use vmtool_tests::Project;

use crate::driver::{ALL_TOOLS, Pi, assert_fails, ok, project};

#[test]
fn every_tool_runs_in_the_guest() {
    let mut project = project();
    project.env.insert("DEMO_API_KEY".into(), "canary-value".into());
    project.env.insert("DEMO_COLOUR".into(), "plain-value".into());
    let host_only = project.outside("home/host-only");
    project.write(&host_only, "host\n");
    let mut pi = Pi::sandboxed(&project, &ALL_TOOLS);
    all_tools_share_a_file_that_the_host_does_not_have(&mut pi);
    the_home_folder_is_the_guests_own(&project, &mut pi, &host_only);
    commands_get_no_secret_variable(&mut pi);
    a_users_command_and_a_tool_can_overlap(&mut pi);
    pi.quit();
}

fn all_tools_share_a_file_that_the_host_does_not_have(pi: &mut Pi) {
    let folder = format!("/tmp/guest-only-{}", std::process::id());
    let file = format!("{folder}/file");
    ok(pi.tool("write", json!({"path": file, "content": "hay\n"})));
    ok(pi.tool("edit", json!({"path": file, "edits": [{"oldText": "hay", "newText": "needle"}]})));
    assert_eq!(ok(pi.read(&file)), "needle\n");
    assert_eq!(ok(pi.tool("grep", json!({"pattern": "needle", "path": folder}))), "file:1: needle");
    assert_eq!(ok(pi.tool("find", json!({"pattern": "*", "path": folder}))), "file");
    assert_eq!(ok(pi.tool("ls", json!({"path": folder}))), "file");
    assert_eq!(ok(pi.bash(&format!("cat {file}"))), "needle\n");
    assert_eq!(ok(pi.bang(&format!("cat {file}"))), "needle\n");
    assert_eq!(ok(pi.step(json!({"bang": format!("cat {file}"), "excludeFromContext": true}))), "needle\n");
    assert!(!Path::new(&folder).exists());
}

fn the_home_folder_is_the_guests_own(project: &Project, pi: &mut Pi, host_only: &Path) {
    assert_fails(pi.read(host_only), "ENOENT");
    assert_fails(pi.read("~/host-only"), "ENOENT");
    ok(pi.tool("write", json!({"path": "~/host-only", "content": "guest\n"})));
    assert_eq!(ok(pi.bash("cat ~/host-only")), "guest\n");
    assert_eq!(project.read(host_only), "host\n");
}

fn commands_get_no_secret_variable(pi: &mut Pi) {
    for environment in [ok(pi.bash("env")), ok(pi.bang("env"))] {
        assert!(environment.contains("plain-value") && !environment.contains("canary-value"), "{environment}");
    }
}

fn a_users_command_and_a_tool_can_overlap(pi: &mut Pi) {
    let waiting = pi.begin_until_ready(json!({"bang": "echo ready; until [ -e /tmp/go ]; do sleep 0.1; done"}));
    ok(pi.bash("touch /tmp/go"));
    assert_eq!(ok(pi.finish(waiting)), "ready\n");
}
