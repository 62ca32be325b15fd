//! Behaviour that does not depend on the machine: help, refusals, and the kernel's set-up.

use serde_json::{Value, json};
use vmtool_tests::{Project, run, setting};

use crate::host_faults::project_with_own_kernel;

#[test]
fn every_command_has_help() {
    let project = Project::default();
    let overview = run(&mut project.vmtool(&["--help"])).ok();
    for command in ["setup", "status", "exec", "tool", "serve", "pi", "install-extension", "log", "approve"] {
        assert!(overview.contains(&format!("\n  {command} ")));
        assert!(run(&mut project.vmtool(&[command, "--help"])).ok().contains(&format!("Usage: vmtool {command}")));
    }
}

#[test]
fn bad_options_are_refused_with_their_cause_and_run_nothing() {
    let project = Project::default();
    project.host("mkdir sub ../other; ln -s ../other link");
    let home = project.outside("home");
    for (options, cause) in [
        (&["--memory", "1M"][..], "128M"),
        (&["--cpus", "0"], "1 to 64"),
        (&["--timeout", "0"], "timeout"),
        (&["--workspace", "nope"], "name an existing folder"),
        (&["--workspace", "/"], "--force-workspace"),
        (&["--workspace", home.to_str().unwrap()], "--force-workspace"),
        (&["--session", "abcd"], "no live session abcd"),
        (&["--session", "abcd", "--root"], "cannot be used with"),
        (&["--mount", "nope"], "cannot mount nope"),
        (&["--mount", "sub:/data"], "cannot be read-only"),
        (&["--mount", "link:/data"], "symlink that the VM can change"),
        (&["--mount", "../other:/proc/x"], "is taken"),
        (&["--mount", "../other:/workspace/new"], "its mount point must exist"),
        (&["--mount", "../home/.config/vmtool"], "holds vmtool's or Pi's own settings"),
        (&["--mount", "../home/.config/vmtool/config.toml:/config"], "holds vmtool's or Pi's own settings"),
        (&["--workspace", "../home/.config/vmtool"], "holds vmtool's or Pi's own settings"),
        (&["--allow-tools", "cat"], "the tools are read"),
    ] {
        project.exec(options, "touch ran").refused(cause);
    }
    assert!(!project.workspace.join("ran").exists());
}

#[test]
fn bad_arguments_of_a_tool_are_refused() {
    let project = Project::default();
    run(&mut project.vmtool(&["tool", "read", "{"])).refused("bad arguments for read");
    run(&mut project.vmtool(&["tool", "write", r#"{"path": "ran"}"#])).refused("missing field `content`");
    assert!(!project.workspace.join("ran").exists());
}

#[test]
fn an_unknown_config_key_is_refused_with_its_line() {
    let project = Project::default();
    project.configure("\nmemroy = '2G'\n");
    project.exec(&[], "touch ran").refused("config.toml, line 3: unknown key `memroy`");
    assert!(!project.workspace.join("ran").exists());
}

#[test]
fn auto_takes_kvm_only_where_it_is_usable_and_kvm_never_falls_back() {
    let project = Project::default();
    let status = |backend| {
        serde_json::from_str::<Value>(&run(&mut project.vmtool(&["status", "--json", "--backend", backend])).stdout)
            .unwrap()
    };
    let (auto, kvm) = (status("auto"), status("kvm"));
    match auto["kvmUnavailable"].as_str() {
        None => assert_eq!((&auto["machine"], &kvm["canRun"]), (&json!("kvm"), &json!(true))),
        Some(reason) => {
            assert_eq!((&auto["machine"], &kvm["canRun"]), (&json!("qemu"), &json!(false)));
            project.exec(&["--backend", "kvm"], "true").refused(reason);
        }
    }
}

#[test]
fn without_qemu_every_call_fails_with_the_cure() {
    let mut project = Project::default();
    project.env.insert("PATH".into(), "/nowhere".into());
    project.exec(&["--backend", "qemu"], "true").refused("apt-get install qemu-system-x86");
    assert_eq!(run(&mut project.vmtool(&["status", "--backend", "qemu"])).code, Some(1));
    let mut session = project.serve(&["--backend", "qemu"]);
    let call = session.begin("ls", json!({}));
    assert!(session.finish(call)["error"]["message"].as_str().unwrap().contains("qemu-system-x86"));
}

#[test]
fn a_kernel_that_does_not_boot_is_reported() {
    let project = project_with_own_kernel();
    // With no checksum to compare them with, the files are not taken for damaged and fetched again.
    project.host(
        r#"cd $XDG_CACHE_HOME/vmtool/kernel/stock; echo broken | tee vmlinux bzImage
           echo '{"version": 1, "files": {}}' > checksums.json"#,
    );
    project.exec(&[], "true").refused("the VM stopped while booting");
}

#[test]
fn a_broken_tuned_kernel_is_named() {
    let project = project_with_own_kernel();
    project.write(project.outside("cache/vmtool/kernel/tuned.bzImage"), "broken");
    project.exec(&[], "true").refused("cannot use the tuned kernel");
}

#[test]
fn status_warns_of_what_still_runs_on_the_host() {
    let project = Project::default();
    let status = || serde_json::from_str::<Value>(&run(&mut project.vmtool(&["status", "--json"])).ok()).unwrap();
    let extension = format!("{}/extension", setting("VMTOOL_TEST_SOURCE"));
    project.write(project.outside("home/.pi/agent/settings.json"), json!({"packages": [extension]}).to_string());
    assert_eq!(status()["warnings"], json!([]));

    let servers =
        json!({"mcpServers": {"files": {"command": "x", "env": {"KEY": "made-up"}}, "off": {"enabled": false}}});
    project.write(project.outside("home/.pi/agent/mcp.json"), servers.to_string());
    project.write(".pi/extensions/de\nploy\x1b[2J.ts", "");
    project.write(".pi/settings.json", json!({"packages": [{"source": extension, "extensions": []}]}).to_string());
    let kinds: Vec<_> =
        status()["warnings"].as_array().unwrap().iter().map(|warning| warning["kind"].clone()).collect();
    assert_eq!(kinds, ["mcp-servers", "extensions", "unloads"]);
    let shown = run(&mut project.vmtool(&["status"])).ok();
    assert!(shown.contains("outside the VM: files (") && shown.contains(r"de\nploy\u{1b}[2J.ts"), "{shown}");
    assert!(!shown.contains("made-up"));
}

mod slow {
    #[test]
    fn the_first_command_fetches_a_kernel() {
        let mut project = vmtool_tests::Project::default();
        project.env.remove("XDG_CACHE_HOME");
        assert_eq!(project.exec(&[], "echo booted").ok(), "booted\n");
        assert_eq!(project.host("ls ~/.cache/vmtool/kernel"), "stock\n");
    }
}
