//! Pi's own commands, through `vmtool pi`.

use vmtool_tests::{Project, run, setting};

#[test]
fn pis_own_commands_reach_it_as_commands_even_outside_a_project() {
    let mut project = Project::default();
    project.workspace = project.outside("home");
    project.env.insert("PI_OFFLINE".into(), "1".into());
    project.write("tiny/package.json", r#"{"name": "tiny"}"#);
    project.run_vmtool("pi install ./tiny").ok();
    assert!(project.read(".pi/agent/settings.json").contains("tiny"));
    assert_eq!(project.run_vmtool("pi update --help").ok(), project.host("pi update --help"));
}

#[test]
fn a_command_that_an_older_pi_would_take_for_a_prompt_gets_the_extension() {
    let mut project = Project::default();
    let old_pi = "#!/bin/sh\ncase $* in *--help) echo '  pi list   List extensions' ;; *) echo \"$*\" ;; esac\n";
    project.write(project.outside("home/bin/pi"), old_pi);
    project.host("chmod +x ~/bin/pi");
    project.env.insert("PATH".into(), format!("{}:{}", project.outside("home/bin").display(), setting("PATH")));
    assert_eq!(project.run_vmtool("pi --agent-dir other list").ok(), "--agent-dir other list\n");
    for arguments in [&["mcp", "list"][..], &["list the files"], &["-p", "list"]] {
        assert!(run(project.vmtool(&["pi"]).args(arguments)).ok().starts_with("-e "), "{arguments:?}");
    }
}
