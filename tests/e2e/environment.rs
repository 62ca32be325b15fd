//! The env denylist, through every way of running a command.

use serde_json::json;
use vmtool_tests::{Project, run};

fn project_with_secrets() -> Project {
    let mut project = Project::default();
    let token = ["ghp", &"aB3dE5".repeat(6)].join("_");
    let variables = [
        ("DEMO_API_KEY", "canary-value"),
        ("anthropic_base", "canary-provider"),
        ("INNOCENT_COPY", "canary-value"),
        ("SHAPED", &token),
        ("DATABASE", "postgres://me:canary-password@db/x"),
        ("SSH_AUTH_SOCK", "/run/canary.sock"),
        ("https_proxy", "http://canary.test:3128"),
        ("KEYBOARD_LAYOUT", "kept"),
        ("GIT_AUTHOR_NAME", "kept"),
    ];
    project.env.extend(variables.map(|(name, value)| (name.to_owned(), value.to_owned())));
    project
}

#[test]
fn secrets_reach_no_command_and_no_helper_process() {
    let project = project_with_secrets();
    let mut session = project.serve(&["--root"]);
    let given = session.begin("exec", json!({"command": "env", "env": project.env}));
    session.finish(given);
    let everywhere = "cat /proc/[0-9]*/environ /proc/cmdline 2>/dev/null | tr '\\0' '\\n'";
    for env in [
        project.exec(&[], "env").ok(),
        session.output(given),
        session.sh(everywhere),
        session.text("bash", json!({"command": "env"})),
    ] {
        assert!(!env.contains("canary") && !env.contains("ghp_") && !env.contains("TMPDIR"), "{env}");
        assert!(
            ["KEYBOARD_LAYOUT=kept", "GIT_AUTHOR_NAME=kept", "PWD=/workspace"].iter().all(|kept| env.contains(kept)),
            "{env}"
        );
    }
    let helpers = vmtool_tests::descendants(session.child.id());
    assert!(helpers.iter().any(|(_, command)| command.contains("__vmm")));
    for (pid, command) in helpers {
        assert_eq!(
            vmtool_tests::readable_environment(pid),
            (!command.contains("__egress")).then(String::new),
            "{command}"
        );
        let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
        assert!(command.contains("__janitor") || status.contains("Seccomp:\t2"), "{command} is not confined");
    }

    for flags in [&["status"][..], &["status", "--json"]] {
        let status = run(&mut project.vmtool(flags)).ok();
        assert!(
            ["DEMO_API_KEY", "INNOCENT_COPY", "SHAPED", "DATABASE"].iter().all(|name| status.contains(name)),
            "{status}"
        );
        assert!(!status.contains("canary") && !status.contains("KEYBOARD"), "{status}");
    }
}

#[test]
fn config_and_flags_deny_more_and_allow_by_name() {
    let project = project_with_secrets();
    let script = "echo $DEMO_API_KEY, $KEYBOARD_LAYOUT, $GIT_AUTHOR_NAME, $SSH_AUTH_SOCK, $SET";
    project.configure("[env]\nallow = ['DEMO_*']\ndeny = ['keyboard_layout']\n");
    assert_eq!(
        project.exec(&["--env", "SSH_AUTH_SOCK", "--env", "SET=a=b"], script).ok(),
        "canary-value, , kept, /run/canary.sock, a=b\n"
    );
    project.configure("[env]\nmode = 'allowlist'\nallow = ['KEYBOARD_LAYOUT']\n");
    assert_eq!(project.exec(&[], script).ok(), ", kept, , ,\n");
}
