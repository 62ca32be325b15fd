//! `/vmtool allow` on a secret file, as Pi's user and model see it.

use serde_json::json;
use vmtool_tests::{Project, find_helper, is_alive, kill, wait_until};

use crate::driver::{Pi, assert_fails, ok, project, source};

const PRINT_VALUE: &str = "node --env-file=.env -p process.env.NAME";

/// Runs `/vmtool allow`, picks the choice that starts with `choice`, and returns what the user is then told.
fn allow(pi: &mut Pi, path: &str, choice: &str) -> String {
    pi.step(json!({"prompt": format!("/vmtool allow {path}"), "selects": choice}));
    pi.notices().pop().unwrap()
}

#[test]
fn the_user_can_open_a_secret_masked_or_real() {
    let project = project();
    project.configure("[guard]\ndeny-read = ['denied']\n[network]\nmap-hosts = ['db.test:5432=127.0.0.1:1']\n");
    project.host("mkdir keys; echo NAME=made-up | tee .env .env.other denied ../outside; echo made-up > keys/id_rsa; ln -s ../outside out.env");
    let mut pi = Pi::sandboxed(&project, &[]);
    what_stays_closed_is_not_called_open(&mut pi);
    each_choice_takes_effect_at_once(&mut pi);
    a_new_vm_gets_the_same_files_and_no_others(&project, &mut pi);

    pi.prompt("/vmtool");
    assert!(pi.notices().pop().unwrap().contains("Allowed hosts: db.test:5432=127.0.0.1:1"));
    pi.quit();
    assert!(project.run_vmtool("log").ok().contains("/.env (real)"));
}

fn what_stays_closed_is_not_called_open(pi: &mut Pi) {
    for (path, choice, message) in [
        (".env", "No", "The VM cannot read the file"),
        ("keys/id_rsa", "Masked", "The VM cannot read the file"),
        ("keys", "Real", "Any secret in it stays closed"),
        ("denied", "Real", "stays closed, as it matches `deny-read`"),
        ("out.env", "Real", "stays closed, as it is not in a folder that is shared"),
    ] {
        let told = allow(pi, path, choice);
        assert!(told.contains(message), "{path}: {told}");
    }
    assert_fails(pi.bash("cat .env || cat keys/id_rsa || cat denied || cat out.env"), "`/vmtool allow PATH`");
}

fn each_choice_takes_effect_at_once(pi: &mut Pi) {
    assert!(allow(pi, ".env", "Masked").starts_with("The VM reads a masked copy"));
    assert!(ok(pi.bash(PRINT_VALUE)).starts_with("masked\n"));
    assert!(allow(pi, "/workspace/.env", "Real").starts_with("The VM can read the real file"));
    assert_eq!(ok(pi.bash(&format!("{PRINT_VALUE}; stat -c %s .env"))), "made-up\n13\n");
}

fn a_new_vm_gets_the_same_files_and_no_others(project: &Project, pi: &mut Pi) {
    allow(pi, ".env.other", "Masked");
    allow(pi, "keys/id_rsa", "Real");
    project.host("echo NAME=closed > .env.closed");
    ok(pi.bash("ln -sf ../.env.closed keys/id_rsa"));
    let vmm = find_helper(pi.serve_pid(), "__vmm").unwrap();
    kill(vmm);
    wait_until("the VM is gone", 30, || !is_alive(vmm));
    let seen = ok(pi.bash("tail -qn1 .env .env.other; ! cat keys/id_rsa 2> /dev/null"));
    assert!(seen.starts_with("NAME=made-up\nNAME=masked\n") && seen.contains("a new VM was started"), "{seen}");
}

#[test]
fn an_older_vmtool_is_named_as_the_reason_why_a_secret_stays_closed() {
    let mut project = project();
    project.env.insert("VMTOOL_BIN".into(), source("tests/pi/fake-serve.mjs"));
    let mut pi = Pi::sandboxed(&project, &[]);
    assert!(allow(&mut pi, ".env", "Real").contains("too old to open secrets"));
    pi.quit();
}
