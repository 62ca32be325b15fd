//! `run`, `shell`, `log`, `diff` and `undo` on a remote machine.

use serde_json::Value;
use vmtool_tests::{Project, RemoteMachine, Terminal, run, wait_until};

/// Starts a remote machine, and returns the flag that names it, for a shell.
fn start(project: &Project) -> (RemoteMachine, String) {
    let remote = RemoteMachine::start(project, "");
    project.write(project.outside("reach"), format!("exec {} \"$@\"", remote.command));
    (remote, format!("--remote 'sh {}'", project.outside("reach").display()))
}

/// Suspends the program in `terminal`, calls `meanwhile`, and resumes it.
fn suspend(terminal: &Terminal, usual_modes: &str, meanwhile: impl FnOnce()) {
    terminal.press("C-z");
    terminal.assert_exit_code(148);
    assert_eq!(terminal.modes(), usual_modes);
    meanwhile();
    terminal.enter("fg");
    wait_until("the terminal is raw again", 60, || terminal.modes() != usual_modes);
}

#[test]
fn a_program_gets_the_terminal_and_its_call_can_be_reviewed_and_undone() {
    let project = Project::default();
    let (remote, flag) = start(&project);
    let terminal = Terminal::open(&project);
    let usual = terminal.modes();
    let script =
        r#"echo up$((1+1)); read word; printf "$word \033[2J\n" > made; echo got-$word $(stty size); exec sleep 999"#;
    terminal.enter(&format!("vmtool run -- sh -c '{script}'"));
    terminal.wait_for("up2");
    suspend(&terminal, &usual, || {
        terminal.resize(80, 20);
        a_shell_joins_the_session(&project, &remote);
    });
    terminal.enter("this");
    terminal.wait_for("got-this 20 80");
    terminal.press("C-c");
    terminal.assert_exit_code(130);
    assert_eq!((terminal.modes(), remote.project.host("ls")), (usual, "made\n".into()));

    let remotely = |arguments: &[&str]| run(project.vmtool(arguments).args(["--remote", &remote.command]));
    project.run_vmtool("log").refused("a machine with --remote");
    assert!(remotely(&["log"]).ok().contains("exit code 130"));
    for arguments in [&["diff"][..], &["diff", "--json"], &["log", "--list", "--json"]] {
        assert_eq!(remotely(arguments).ok(), run(&mut remote.project.vmtool(arguments)).ok());
    }
    terminal.enter(&format!("vmtool diff {flag}"));
    terminal.wait_for(r"+this \u{1b}[2J");
    remotely(&["undo"]).refused("then pass --yes");
    terminal.assert_exit_code(0);
    terminal.enter(&format!("vmtool undo {flag}"));
    terminal.wait_for("Undo it? [y/N]");
    terminal.enter("y");
    terminal.assert_exit_code(0);
    assert!(terminal.screen().contains(&format!("vmtool undo {flag} --to")), "{}", terminal.screen());
    assert_eq!(remote.project.host("ls"), "");
}

fn a_shell_joins_the_session(project: &Project, remote: &RemoteMachine) {
    let status: Value = serde_json::from_str(&remote.project.run_vmtool("status --json").ok()).unwrap();
    project
        .write(project.outside("script"), "test -t 0 || cat /proc/[0-9]*/comm | grep -cx sh; echo $GIVEN >&2; exit 5");
    let mut command = project.vmtool(&["shell", "--remote", &remote.command, "--env", "GIVEN=given", "--session"]);
    command.arg(status["sessions"][0]["id"].as_str().unwrap());
    let outcome = run(command.stdin(std::fs::File::open(project.outside("script")).unwrap()));
    assert_eq!((outcome.code, &*outcome.stdout, &*outcome.stderr), (Some(5), "1\n", "given\n"));
}

mod slow {
    use super::*;

    #[test]
    fn a_link_survives_a_long_suspension_and_its_loss_restores_the_terminal() {
        let project = Project::default();
        let (remote, _) = start(&project);
        let terminal = Terminal::open(&project);
        let usual = terminal.modes();
        terminal.enter("vmtool run -- sh -c 'echo up$((1+1)); read word; echo got-$word; exec sleep 999'");
        terminal.wait_for("up2");
        suspend(&terminal, &usual, || std::thread::sleep(std::time::Duration::from_secs(45)));
        terminal.enter("this");
        terminal.wait_for("got-this");
        remote.relay.cut();
        terminal.assert_exit_code(125);
        assert!(terminal.modes() == usual && terminal.screen().contains("was lost"), "{}", terminal.screen());
    }
}
