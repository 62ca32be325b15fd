//! Every tool and `!` runs in the guest, and gets nothing of the host's that it should not.

use serde_json::json;

use crate::driver::{ALL_TOOLS, Pi, assert_fails, ok, project};

#[test]
fn every_tool_runs_in_the_guest() {
    let mut project = project();
    project.env.insert("DEMO_API_KEY".into(), "canary-value".into());
    project.env.insert("DEMO_COLOUR".into(), "plain-value".into());
    let host_only = project.outside("home/host-only");
    project.write(&host_only, "host\n");
    let folder = format!("/tmp/guest-only-{}", std::process::id());
    let file = format!("{folder}/file");
    let mut pi = Pi::sandboxed(&project, &ALL_TOOLS);

    ok(pi.tool("write", json!({"path": file, "content": "hay\n"})));
    ok(pi.tool("edit", json!({"path": file, "edits": [{"oldText": "hay", "newText": "needle"}]})));
    assert_eq!(ok(pi.read(&file)), "needle\n");
    assert_eq!(ok(pi.tool("grep", json!({"pattern": "needle", "path": folder}))), "file:1: needle");
    assert_eq!(ok(pi.tool("find", json!({"pattern": "*", "path": folder}))), "file");
    assert_eq!(ok(pi.tool("ls", json!({"path": folder}))), "file");
    assert_eq!(ok(pi.bash(&format!("cat {file}"))), "needle\n");
    assert_eq!(ok(pi.bang(&format!("cat {file}"))), "needle\n");
    assert_eq!(ok(pi.step(json!({"bang": format!("cat {file}"), "excludeFromContext": true}))), "needle\n");
    assert!(!std::path::Path::new(&folder).exists());

    assert_fails(pi.read(&host_only), "ENOENT");
    assert_fails(pi.read("~/host-only"), "ENOENT");
    ok(pi.tool("write", json!({"path": "~/host-only", "content": "guest\n"})));
    assert_eq!(ok(pi.bash("cat ~/host-only")), "guest\n");
    assert_eq!(project.read(&host_only), "host\n");

    for environment in [ok(pi.bash("env")), ok(pi.bang("env"))] {
        assert!(environment.contains("plain-value") && !environment.contains("canary-value"), "{environment}");
    }

    let waiting = pi.begin_until_ready(json!({"bang": "echo ready; until [ -e /tmp/go ]; do sleep 0.1; done"}));
    ok(pi.bash("touch /tmp/go"));
    assert_eq!(ok(pi.finish(waiting)), "ready\n", "`!` and a tool overlap");
    pi.quit();
}
