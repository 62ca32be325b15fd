//! `vmtool run` and `vmtool shell`.

use serde_json::json;
use vmtool_tests::{Project, Terminal, descendants, is_alive, run, wait_until};

const GUEST_PROMPT: &str = "/workspace$";

fn processes(terminal: &Terminal) -> Vec<(u32, String)> {
    descendants(terminal.state("#{pane_pid}").parse().unwrap())
}

#[test]
fn a_shell_has_its_size_its_keys_and_job_control() {
    let project = Project::default();
    let terminal = Terminal::open(&project);
    let usual = terminal.modes();
    terminal.enter("vmtool shell");
    terminal.wait_for_prompt(GUEST_PROMPT);
    terminal.enter("echo $(hostname) $(stty size) $(test -t 0 -a -t 2 && echo terminal) $TERM | tee made");
    terminal.wait_for(&format!("vmtool 30 100 terminal {}", terminal.state("#{default-terminal}")));

    terminal.enter("sh -c 'trap \"stty size\" WINCH; echo wait$((1+1)); while :; do sleep 0.2; done'");
    terminal.wait_for("wait2");
    terminal.resize(90, 25);
    terminal.wait_for("25 90");
    terminal.press("C-z");
    terminal.wait_for("Stopped");
    terminal.enter("fg; echo ended-$?");
    terminal.wait_for_prompt("done'");
    terminal.press("C-c");
    terminal.wait_for_prompt(GUEST_PROMPT);

    terminal.enter("stty raw; echo raw$((1+1)); head -c 5 | od -An -tx1; stty sane");
    terminal.wait_for("raw2");
    ["C-c", "C-z", "C-s", "C-d", "Enter"].into_iter().for_each(|key| terminal.press(key));
    terminal.wait_for("03 1a 13 04 0d");

    terminal.enter("seq 20000; exit 7");
    terminal.assert_exit_code(7);
    assert!(terminal.screen().contains("19999\n20000\n"));
    assert_eq!((terminal.modes(), project.leftovers()), (usual, String::new()));
    run(&mut project.vmtool(&["undo", "--yes"])).ok();
    assert_eq!(project.host("ls"), "");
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
fn a_shell_joins_a_live_session_and_every_way_out_restores_the_terminal() {
    let project = Project::default();
    project.write("draw", r"printf '\033[?1049h\033[?25l\033[?1000h'; cat /tmp/mark; exec sleep 999");
    let mut session = project.serve(&[]);
    let id = session.call("info", json!({}))["id"].as_str().unwrap().to_owned();
    session.sh("echo beside-the-agent > /tmp/mark");
    let terminal = Terminal::open(&project);
    let state = || (terminal.modes(), terminal.state("#{alternate_on} #{cursor_flag} #{mouse_any_flag}"));
    let usual = state();

    terminal.enter(&format!("vmtool shell --session {id}"));
    terminal.wait_for_prompt(GUEST_PROMPT);
    terminal.resize(90, 25);
    terminal.enter("until [ \"$(stty size)\" = '25 90' ]; do sleep 0.1; done; cp /tmp/mark /tmp/seen; exit 3");
    terminal.assert_exit_code(3);
    assert_eq!(session.sh("cat /tmp/seen"), "beside-the-agent\n");

    for (way, code) in [("TERM", 143), ("HUP", 129), ("KILL", 137), ("timeout", 124), ("VM", 125)] {
        let timeout = if way == "timeout" { "--timeout 10" } else { "" };
        terminal.enter(&format!("vmtool run --session {id} {timeout} -- sh draw"));
        wait_until("the program draws", 300, || state().1 == "1 0 1");
        match way {
            "timeout" => {}
            "VM" => {
                let below = descendants(session.child.id());
                vmtool_tests::kill(below.iter().find(|(_, command)| command.contains("__vmm")).unwrap().0);
            }
            signal => drop(project.host(&format!("kill -{signal} {}", processes(&terminal)[0].0))),
        }
        wait_until(&format!("the terminal is as it was after {way}"), 60, || state() == usual);
        terminal.enter("");
        terminal.assert_exit_code(code);
        if way != "VM" {
            session.sh("while grep -qsx sleep /proc/[0-9]*/comm; do :; done");
        }
    }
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
    wait_until("all has ended", 60, || {
        !running.iter().any(|(pid, _)| is_alive(*pid)) && project.leftovers().is_empty()
    });
}

#[test]
fn without_a_terminal_the_streams_stay_apart_and_exact() {
    let project = Project::default();
    project.configure("timeout = 0.001");
    project.write("script", "test -t 0 || printf 'a\\nb'; echo c >&2; exit 5");
    let outcome = run(project.vmtool(&["shell"]).stdin(std::fs::File::open(project.workspace.join("script")).unwrap()));
    assert_eq!((outcome.code, &*outcome.stdout, &*outcome.stderr), (Some(5), "a\nb", "c\n"));
    run(&mut project.vmtool(&["shell", "--session", "00000000"])).refused("00000000");
}
