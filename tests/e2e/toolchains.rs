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
        session.sh("ls -d /etc/ssh/*key /etc/machine-id /etc/ssl/private/* /var/log/*.log /root/* 2>/dev/null || true"),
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
    let refusals = session.sh("mkdir -p /mnt; mount -t virtiofs tools /mnt; cd /mnt/0$HOME; ls -A . .cargo; not cat .netrc 2>/dev/null; rm .cargo/bin/tool 2>&1 || true");
    assert_eq!(refusals, ".:\n.cargo\n\n.cargo:\nbin\nrm: cannot remove '.cargo/bin/tool': Read-only file system\n");
    assert_eq!(project.host("tool; ! test -e /usr/bin/planted"), "one\n");
}

#[test]
fn a_toolchain_that_changes_on_the_host_changes_in_the_guest() {
    let project = project_with_toolchain();
    let mut session = project.serve(&[]);
    session.sh("touch /tmp/first-vm");
    a_changed_or_added_program_runs_in_the_same_vm(&project, &mut session);
    a_running_program_survives_its_update(&project, &mut session);
    a_replaced_folder_gets_a_new_vm_when_nothing_runs(&project, &mut session);
}

fn a_changed_or_added_program_runs_in_the_same_vm(project: &Project, session: &mut Session) {
    session.sh("tool; not type other 2>/dev/null");
    project.host("cd ~/.cargo/bin; echo 'echo two' > tool; cp tool other");
    assert_eq!(session.allowed("tool; other; ls /tmp/first-vm"), "two\ntwo\n/tmp/first-vm\n");
}

fn a_running_program_survives_its_update(project: &Project, session: &mut Session) {
    project.host("cp /bin/bash ~/.cargo/bin/program");
    let script =
        "program -c 'echo ready; until test -e updated; do sleep 0.1; done; help printf >/dev/null; tool; true'";
    let running = session.begin_until_ready(script);
    project.host(
        "cp /bin/echo ~/new; mv ~/new ~/.cargo/bin/program; echo 'echo three' > ~/.cargo/bin/tool; touch updated",
    );
    assert_eq!(session.finish(running)["result"]["exitCode"], 0);
    assert_eq!(session.output(running), "ready\nthree\n");
    assert_eq!(session.allowed("program new; ls /tmp/first-vm"), "new\n/tmp/first-vm\n");
}

fn a_replaced_folder_gets_a_new_vm_when_nothing_runs(project: &Project, session: &mut Session) {
    session.sh("tool; sleep 600 >/dev/null 2>&1 & echo $! > /tmp/job");
    project.host("cd ~/.cargo; cp -r bin new; echo 'echo four' > new/tool; mv bin old; mv new bin");
    let text = session.text(
        "bash",
        json!({"command": "job=$(cat /tmp/job); kill $job; while test -e /proc/$job; do sleep 0.1; done"}),
    );
    assert!(text.contains(".cargo/bin was replaced on the host, and this VM cannot see the new one"), "{text}");
    let text = session.text("bash", json!({"command": "tool; ! test -e /tmp/first-vm"}));
    assert!(text.starts_with("four\n\n\n[vmtool: A toolchain was replaced on the host"), "{text}");
}

#[test]
fn what_the_host_makes_private_leaves_the_guest() {
    let mut project = Project::default();
    project.host("umask 022; mkdir -p ../opt/bin/sub/inner; head -c 4M /dev/zero > ../opt/bin/file; touch ../opt/bin/sub/inner/a");
    let folder = project.outside("opt/bin").display().to_string();
    project.env.insert("PATH".into(), format!("{folder}:/usr/bin:/bin"));
    let mut session = project.serve(&[]);

    let read_later =
        format!("exec < {folder}/file; echo ready; until test -e done; do sleep 0.1; done; grep -c made-up");
    let running = session.begin_until_ready(&read_later);
    project.host(&format!(
        "chmod 600 {folder}/file; echo made-up | dd of={folder}/file conv=notrunc status=none; touch done"
    ));
    assert_ne!(session.finish(running)["result"]["exitCode"], 0, "{}", session.output(running));

    let running = session.begin_until_ready(&format!("cd {folder}/sub/inner; echo ready; sleep 600"));
    project.host(&format!("chmod 700 {folder}/sub"));
    assert!(session.finish(running)["error"]["message"].as_str().unwrap().contains("sub was made private on the host"));
}

#[test]
fn status_names_programs_on_path_that_will_not_run() {
    let mut project = project_with_toolchain();
    project.host("mkdir -p ~/.pi/agent/bin; touch ~/.pi/agent/bin/pi; chmod +x ~/.pi/agent/bin/pi ~/bin/own");
    let path = format!("{}:{}", project.env["PATH"], project.outside("home/.pi/agent/bin").display());
    project.env.insert("PATH".into(), path);
    let status = project.run_vmtool("status").ok();
    assert!(
        status.contains("home/bin/own is on PATH, but will not run in the VM: its folder is not a toolchain"),
        "{status}"
    );
    assert!(status.contains("agent/bin/pi is on PATH, but will not run in the VM: it is inside Pi's"), "{status}");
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
