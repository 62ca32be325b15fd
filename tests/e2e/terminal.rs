//! `vmtool run` and `vmtool shell`.

use vmtool_tests::{Project, Terminal, descendants, have_ended, kill, run, shared_vm, wait_until};

const GUEST_PROMPT: &str = "/workspace$";

/// Returns the processes that the terminal's shell has started.
fn processes(terminal: &Terminal) -> Vec<(u32, String)> {
    descendants(terminal.expand("#{pane_pid}").parse().unwrap())
}

#[test]
fn a_shell_has_its_size_its_keys_and_job_control() {
    let project = Project::default();
    let terminal = Terminal::open(&project);
    let usual = terminal.modes();
    terminal.enter("vmtool shell");
    terminal.wait_for_prompt(GUEST_PROMPT);
    the_shell_has_the_terminals_size_and_type(&terminal);
    resizing_suspending_and_interrupting_reach_a_job(&terminal);
    control_keys_reach_a_program_in_raw_mode(&terminal);

    terminal.enter("seq 20000; exit 7");
    terminal.assert_exit_code(7);
    assert!(terminal.screen().contains("19999\n20000\n"));
    assert_eq!((terminal.modes(), project.leftovers()), (usual, String::new()));
    project.run_vmtool("undo --yes").ok();
    assert_eq!(project.host("ls"), "");
}

/// This also makes a file, for the undo to remove.
fn the_shell_has_the_terminals_size_and_type(terminal: &Terminal) {
    terminal.enter("echo $(hostname) $(stty size) $(test -t 0 -a -t 2 && echo terminal) $TERM | tee made");
    terminal.wait_for(&format!("vmtool 30 100 terminal {}", terminal.expand("#{default-terminal}")));
}

fn resizing_suspending_and_interrupting_reach_a_job(terminal: &Terminal) {
    let traps = r#"trap "stty size" WINCH; trap "echo resumed$((1+1))" CONT"#;
    terminal.enter(&format!("sh -c '{traps}; echo wait$((1+1)); while :; do sleep 0.2; done'"));
    terminal.wait_for("wait2");
    terminal.resize(90, 25);
    terminal.wait_for("25 90");
    terminal.press("C-z");
    terminal.wait_for("Stopped");
    terminal.enter("fg");
    terminal.wait_for("resumed2");
    terminal.press("C-c");
    terminal.wait_for_prompt(GUEST_PROMPT);
}

fn control_keys_reach_a_program_in_raw_mode(terminal: &Terminal) {
    terminal.enter("stty raw; echo raw$((1+1)); head -c 5 | od -An -tx1; stty sane");
    terminal.wait_for("raw2");
    for key in ["C-c", "C-z", "C-s", "C-d", "Enter"] {
        terminal.press(key);
    }
    terminal.wait_for("03 1a 13 04 0d");
}

#[test]
fn a_program_is_suspended_resumed_and_interrupted_like_one_on_the_host() {
    let project = Project::default();
    let terminal = Terminal::open(&project);
    let usual = terminal.modes();
    terminal.enter("vmtool run -- sh -c 'echo up$((1+1)); read word; echo got-$word $(stty size); exec sleep 999'");
    terminal.wait_for("up2");
    terminal.press("C-z");
    terminal.assert_exit_code(148);
    assert_eq!(terminal.modes(), usual);
    terminal.resize(80, 20);
    terminal.enter("fg");
    wait_until("the terminal is raw again", 60, || terminal.modes() != usual);
    terminal.enter("this");
    terminal.wait_for("got-this 20 80");
    terminal.press("C-c");
    terminal.assert_exit_code(130);
    assert_eq!(terminal.modes(), usual);
}

#[test]
fn a_shell_joins_a_live_session() {
    let (project, mut session) = shared_vm();
    session.sh("echo beside-the-agent > /tmp/shell-mark");
    let terminal = Terminal::open(&project);
    let usual = terminal.modes();
    terminal.enter(&format!("vmtool shell --session {}", session.id()));
    terminal.wait_for_prompt(GUEST_PROMPT);
    terminal.resize(90, 25);
    terminal.enter("until [ \"$(stty size)\" = '25 90' ]; do sleep 0.1; done; cp /tmp/shell-{mark,seen}; exit 3");
    terminal.assert_exit_code(3);
    assert_eq!(terminal.modes(), usual);
    assert_eq!(session.sh("cat /tmp/shell-seen"), "beside-the-agent\n");
}

/// Runs a full-screen program through `vmtool run`, calls `end` once it has drawn, and checks that the terminal is
/// restored and that vmtool exits with `code`.
fn assert_terminal_is_restored(project: &Project, terminal: &Terminal, options: &str, end: impl FnOnce(), code: u8) {
    // It switches to the alternate screen, hides the cursor and turns on mouse reports.
    project.write("draw", r"printf '\033[?1049h\033[?25l\033[?1000h'; exec sleep 999");
    let flags = || terminal.expand("#{alternate_on} #{cursor_flag} #{mouse_any_flag}");
    let usual = (terminal.modes(), flags());
    terminal.enter(&format!("vmtool run {options} -- sh draw"));
    wait_until("the program draws", 300, || flags() == "1 0 1");
    end();
    wait_until("the terminal is as it was", 60, || (terminal.modes(), flags()) == usual);
    terminal.enter("");
    terminal.assert_exit_code(code);
}

const WAIT_FOR_PROGRAMS_END: &str = "while grep -qsx sleep /proc/[0-9]*/comm; do :; done";

#[test]
fn a_signal_restores_the_terminal_and_ends_the_program() {
    let (project, mut session) = shared_vm();
    let terminal = Terminal::open(&project);
    for (signal, code) in [("TERM", 143), ("HUP", 129), ("KILL", 137)] {
        let send_signal = || {
            project.host(&format!("kill -{signal} {}", processes(&terminal)[0].0));
        };
        assert_terminal_is_restored(&project, &terminal, &format!("--session {}", session.id()), send_signal, code);
        session.sh(WAIT_FOR_PROGRAMS_END);
    }
}

#[test]
fn the_death_of_the_vm_restores_the_terminal() {
    let project = Project::default();
    let mut session = project.serve(&[]);
    let options = format!("--session {}", session.id());
    let terminal = Terminal::open(&project);
    assert_terminal_is_restored(&project, &terminal, &options, || kill(session.helper_pid("__vmm")), 125);
    assert!(terminal.screen().contains("the VM stopped during this call"), "{}", terminal.screen());
}

#[test]
fn closing_the_terminal_ends_the_vm() {
    let project = Project::default();
    let terminal = Terminal::open(&project);
    terminal.enter("vmtool shell");
    terminal.wait_for_prompt(GUEST_PROMPT);
    let running = processes(&terminal);
    drop(terminal);
    wait_until("all has ended", 60, || have_ended(&running) && project.leftovers().is_empty());
}

#[test]
fn without_a_terminal_the_streams_stay_apart_and_exact() {
    let project = Project::default();
    project.configure("timeout = 0.001");
    project.write("script", "test -t 0 || printf 'a\\nb'; echo c >&2; exit 5");
    let outcome = run(project.vmtool(&["shell"]).stdin(std::fs::File::open(project.workspace.join("script")).unwrap()));
    assert_eq!((outcome.code, &*outcome.stdout, &*outcome.stderr), (Some(5), "a\nb", "c\n"));
}

#[test]
fn a_shell_cannot_join_an_unknown_session() {
    Project::default().run_vmtool("shell --session 00000000").refused("00000000");
}

mod slow {
    use super::*;

    #[test]
    fn a_timeout_restores_the_terminal_and_ends_the_program() {
        let (project, mut session) = shared_vm();
        let terminal = Terminal::open(&project);
        let options = format!("--session {} --timeout 10", session.id());
        assert_terminal_is_restored(&project, &terminal, &options, || {}, 124);
        session.sh(WAIT_FOR_PROGRAMS_END);
    }
}
