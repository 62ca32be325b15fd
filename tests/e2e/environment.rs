//! The filter for environment variables, on every route by which a command can run.

use serde_json::json;
use vmtool_tests::{Project, Session, descendants, readable_environment, status_field};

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
    no_process_in_the_guest_has_a_secret(&project, &mut session);
    the_helpers_have_no_environment(&session);
}

fn no_process_in_the_guest_has_a_secret(project: &Project, session: &mut Session) {
    let with_given_env = session.begin("exec", json!({"command": "env", "env": project.env}));
    session.finish(with_given_env);
    let everywhere = "cat /proc/[0-9]*/environ /proc/cmdline 2>/dev/null | tr '\\0' '\\n'";
    for env in [
        project.exec(&["--session", &session.id()], "env").ok(),
        session.output(with_given_env),
        session.sh(everywhere),
        session.text("bash", json!({"command": "env"})),
    ] {
        assert_is_filtered(&env);
    }
}

#[track_caller]
fn assert_is_filtered(env: &str) {
    assert!(!env.contains("canary") && !env.contains("ghp_") && !env.contains("TMPDIR"), "{env}");
    for kept in ["KEYBOARD_LAYOUT=kept", "GIT_AUTHOR_NAME=kept", "PWD=/workspace"] {
        assert!(env.contains(kept), "{env}");
    }
}

fn the_helpers_have_no_environment(session: &Session) {
    let helpers = descendants(session.child.id());
    assert!(helpers.iter().any(|(_, command)| command.contains("__vmm")));
    for (pid, command) in helpers {
        let expected = if command.contains("__egress") { None } else { Some("") };
        assert_eq!(readable_environment(pid).as_deref(), expected, "{command}");
        assert!(command.contains("__janitor") || status_field(pid, "Seccomp") == 2, "{command} is not confined");
    }
}

#[test]
fn status_names_the_dropped_variables_but_not_their_values() {
    let project = project_with_secrets();
    for arguments in ["status", "status --json"] {
        let status = project.run_vmtool(arguments).ok();
        for name in ["DEMO_API_KEY", "INNOCENT_COPY", "SHAPED", "DATABASE"] {
            assert!(status.contains(name), "{status}");
        }
        assert!(!status.contains("canary") && !status.contains("KEYBOARD"), "{status}");
    }
}

const PRINT_VARIABLES: &str = "echo $DEMO_API_KEY, $KEYBOARD_LAYOUT, $GIT_AUTHOR_NAME, $SSH_AUTH_SOCK, $SET";

#[test]
fn config_and_flags_deny_more_and_allow_by_name() {
    let project = project_with_secrets();
    project.configure("[env]\nallow = ['DEMO_*']\ndeny = ['keyboard_layout']\n");
    assert_eq!(
        project.exec(&["--env", "SSH_AUTH_SOCK", "--env", "SET=a=b"], PRINT_VARIABLES).ok(),
        "canary-value, , kept, /run/canary.sock, a=b\n"
    );
}

#[test]
fn allowlist_mode_passes_only_what_is_named() {
    let project = project_with_secrets();
    project.configure("[env]\nmode = 'allowlist'\nallow = ['KEYBOARD_LAYOUT']\n");
    assert_eq!(project.exec(&[], PRINT_VARIABLES).ok(), ", kept, , ,\n");
}

mod slow {
    #[test]
    fn secrets_reach_no_command_in_a_vm_of_its_own() {
        super::assert_is_filtered(&super::project_with_secrets().exec(&[], "env").ok());
    }
}
