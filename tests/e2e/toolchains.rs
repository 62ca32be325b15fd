//! The guest's root file system has the user's compilers and runtimes, and none of their other files.

use serde_json::json;
use vmtool_tests::{Project, Session, shared_vm};

#[test]
fn the_users_c_compiler_builds_a_program_that_runs_on_both_sides() {
    let (project, mut session) = shared_vm();
    project.write("hello.c", "#include <stdio.h>\nint main(void) { puts(\"from c\"); }\n");
    assert_eq!(session.sh("cc hello.c -o hello; ./hello"), "from c\n");
    assert_eq!(project.host("./hello"), "from c\n");
}

#[test]
fn the_users_python_runs_and_reaches_the_guests_localhost() {
    let (project, mut session) = shared_vm();
    project.write("hello.py", "import socket\ns = socket.create_server(('127.0.0.1', 0))\nsocket.create_connection(('localhost', s.getsockname()[1]))\nprint('from python')\n");
    assert_eq!(session.sh("python3 hello.py"), "from python\n");
}

#[test]
fn the_users_node_and_cargo_run() {
    let (project, mut session) = shared_vm();
    assert_eq!(session.sh("node -p 'process.version'"), project.host("node --version"));
    assert!(session.sh("cargo --version").contains("cargo 1."));
}

#[test]
fn commands_have_the_users_ids_and_umask() {
    let (project, mut session) = shared_vm();
    assert_eq!(session.sh("id -u; id -g; id -un; umask"), project.host("id -u; id -g; id -un; umask"));
}

/// Returns a project whose home folder has a made-up cargo installation on `PATH`.
fn project_with_toolchain() -> Project {
    let mut project = Project::default();
    project.host("mkdir -p ~/.cargo/bin ~/bin; cd; echo 'echo one' | tee .cargo/bin/tool > bin/own; chmod 700 .cargo/bin/tool; echo secret | tee .cargo/credentials.toml > .netrc");
    let home = project.outside("home");
    project.env.remove("CARGO_HOME");
    project.env.insert("PATH".into(), format!("{0}/.cargo/bin:{0}/bin:/usr/bin:/bin", home.display()));
    project
}

#[test]
fn only_named_parts_of_the_home_and_system_folders_are_shared_and_none_can_be_changed() {
    let project = project_with_toolchain();
    project.host("git config --global user.name 'Some \"Q\" One'; git config --global user.email one@example.test; git config --global credential.helper store");
    let mut session = project.serve(&["--root"]);
    private_files_are_not_shared(&mut session);
    git_has_the_users_name_but_not_their_credential_helper(&project, &mut session);
    changes_to_toolchains_stay_in_the_guest(&project, &mut session);
}

fn private_files_are_not_shared(session: &mut Session) {
    assert_eq!(session.sh("tool; cd; find . -type f | sort"), "one\n./.cargo/bin/tool\n./.gitconfig\n");
    assert_eq!(
        session.sh("ls -d /etc/shadow /etc/ssh /etc/machine-id /etc/ssl/private /var/log /root/* 2>/dev/null || true"),
        ""
    );
}

fn git_has_the_users_name_but_not_their_credential_helper(project: &Project, session: &mut Session) {
    session.sh("git init -q; git commit -q --allow-empty -m first; ! git config credential.helper");
    assert_eq!(project.host("git log --format='%an <%ae>'"), "Some \"Q\" One <one@example.test>\n");
}

fn changes_to_toolchains_stay_in_the_guest(project: &Project, session: &mut Session) {
    assert_eq!(session.sh("echo 'echo changed' > ~/.cargo/bin/tool; tool; touch /usr/bin/planted"), "changed\n");
    // The share beneath the overlay is filtered and read-only too.
    let refusals = session.sh("mkdir /mnt; mount -t virtiofs tools /mnt; cd /mnt/0$HOME; ls -A . .cargo; not cat .netrc 2>/dev/null; rm .cargo/bin/tool 2>&1 || true");
    assert_eq!(refusals, ".:\n.cargo\n\n.cargo:\nbin\nrm: cannot remove '.cargo/bin/tool': Read-only file system\n");
    assert_eq!(project.host("tool; ! test -e /usr/bin/planted"), "one\n");
}

#[test]
fn a_toolchain_that_changes_on_the_host_restarts_the_vm_with_a_notice() {
    let project = project_with_toolchain();
    let mut session = project.serve(&[]);
    a_harmless_change_keeps_the_vm(&project, &mut session);
    a_changed_or_added_program_gets_a_new_vm(&project, &mut session);
    a_change_during_a_command_fails_it(&project, &mut session);
}

fn a_harmless_change_keeps_the_vm(project: &Project, session: &mut Session) {
    session.sh("tool; not type other 2>/dev/null; touch /tmp/first-vm");
    project.host("touch ~/unrelated ~/.cargo/bin/lock; rm ~/.cargo/bin/lock; ln ~/.cargo/bin/tool ~/another-name");
    assert_eq!(session.text("bash", json!({"command": "ls /tmp/first-vm"})), "/tmp/first-vm\n");
}

fn a_changed_or_added_program_gets_a_new_vm(project: &Project, session: &mut Session) {
    for (change, command) in
        [("echo 'echo two' > ~/.cargo/bin/tool", "tool"), ("cp ~/.cargo/bin/tool ~/.cargo/bin/other", "other")]
    {
        session.sh("! type other 2>/dev/null");
        project.host(change);
        let text = session.text("bash", json!({"command": format!("{command}; ! test -e /tmp/first-vm")}));
        assert!(
            text.starts_with("two\n\n\n[vmtool: A toolchain changed on the host")
                && text.contains(&format!("bin/{command}")),
            "{text}"
        );
    }
    assert_eq!(session.notices.len(), 2, "{:?}", session.notices);
}

fn a_change_during_a_command_fails_it(project: &Project, session: &mut Session) {
    let running = session.begin_until_ready("tool; echo ready; sleep 600");
    project.host("chmod -x ~/.cargo/bin/tool");
    assert!(session.finish(running)["error"]["message"].as_str().unwrap().contains("a toolchain changed on the host"));
}

mod slow {
    use super::*;

    #[test]
    fn the_users_cargo_builds_and_runs_tests() {
        let project = Project::default();
        project.write("Cargo.toml", "[package]\nname = \"small\"\nedition = \"2021\"\n[lib]\ndoctest = false\n");
        project.write("src/lib.rs", "#[test]\nfn adds() { assert_eq!(1 + 1, 2) }\n");
        assert!(project.serve(&[]).sh("cargo test").contains("test adds ... ok"));
    }

    #[test]
    fn running_an_npm_script_contacts_no_host() {
        let project = Project::default();
        project.write("package.json", r#"{"scripts": {"test": "sleep 3"}}"#);
        project.serve(&[]).allowed("npm test");
    }
}
