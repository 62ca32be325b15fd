//! The guard and the policy, as Pi's model and user see them.

use serde_json::json;
use vmtool_tests::{Project, setting};

use crate::driver::{Pi, assert_fails, ok, project, source};

#[test]
fn the_user_can_approve_what_a_checkout_has_to_change() {
    let project = project();
    project.configure("[guard]\nhold = false\n[policy]\ndeny-commands = ['git\\s+push']\n");
    project.host(
        "git init -qb main; git config user.name A; git config user.email a@example.test
         echo one > .envrc; git add .; git commit -qm one; echo two > .envrc; git commit -qam two",
    );
    let mut pi = Pi::sandboxed(&project, &[]);
    an_approval_needs_a_yes_and_lasts_for_one_change(&project, &mut pi);
    a_path_can_be_approved_by_name(&mut pi);
    the_models_turn_goes_on_after_a_blocked_call(&mut pi);
    pi.quit();
}

fn an_approval_needs_a_yes_and_lasts_for_one_change(project: &Project, pi: &mut Pi) {
    let restore = "git checkout -q HEAD~ -- .envrc";
    assert_fails(pi.bash(restore), "\n\n[vmtool: rule agent-file refused .envrc");
    assert_fails(pi.tool("write", json!({"path": ".envrc", "content": "x"})), "\n\n[vmtool: rule agent-file");

    pi.prompt("/vmtool allow");
    assert_fails(pi.bang(restore), "[vmtool: rule agent-file");
    assert_eq!(project.read(".envrc"), "two\n");
    pi.step(json!({"prompt": "/vmtool allow", "confirms": true}));
    ok(pi.bash("true"));
    ok(pi.bash(restore));
    assert_eq!(project.read(".envrc"), "one\n");
    assert_fails(pi.bash("echo three > .envrc"), "[vmtool: rule agent-file");
}

fn a_path_can_be_approved_by_name(pi: &mut Pi) {
    pi.prompt("/vmtool allow .claude/settings.json");
    ok(pi.tool("write", json!({"path": ".claude/settings.json", "content": "{}"})));
}

fn the_models_turn_goes_on_after_a_blocked_call(pi: &mut Pi) {
    assert_fails(pi.bash("git  push"), "(rule deny-commands)");
    let reply = pi.rpc(json!({"type": "get_last_assistant_text"}));
    assert!(reply["text"].as_str().unwrap().contains("[vmtool: this call was not run"), "the turn must go on: {reply}");
}

#[test]
fn what_still_runs_on_the_host_is_named_and_the_extension_is_guarded() {
    let mut project = project();
    project.host(&format!("cp -r {} ours; cp {} vmtool", source("extension"), setting("VMTOOL_BIN")));
    let other = "export default (pi) => pi.registerTool({ name: 'deploy', label: 'd', description: 'd', \
                 parameters: { type: 'object', properties: {} }, execute: async () => ({ content: [] }) });";
    project.write(project.outside("other.mjs"), other);
    // Pi does not trust this project, and so starts nothing that it names.
    project.write(".pi/mcp.json", json!({"mcpServers": {"files": {"command": "true"}}}).to_string());
    project.env.insert("VMTOOL_BIN".into(), project.workspace.join("vmtool").display().to_string());
    let mut pi = Pi::plain(&project, &["-e", "./ours", "-e", project.outside("other.mjs").to_str().unwrap()]);

    assert_fails(pi.bash("echo >> ours/src/shell.ts"), "[vmtool: rule host-file refused ours/src/shell.ts");
    assert_fails(pi.bash("mv ours theirs"), "[vmtool: rule host-file");
    assert_fails(pi.bash("rm -f vmtool"), "[vmtool: rule host-file refused vmtool");
    let notices = pi.notices();
    let count = |text: &str| notices.iter().filter(|notice| notice.contains(text)).count();
    assert_eq!(
        (count("on the host, outside the VM: deploy"), count("MCP servers run outside the VM: files")),
        (1, 1),
        "{notices:?}"
    );
    pi.quit();
}
