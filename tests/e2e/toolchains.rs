//! The guest's root: the user's compilers, and nothing else of theirs.

use serde_json::json;
use vmtool_tests::Project;

#[test]
fn the_users_cc_python_node_cargo_and_git_work() {
    let project = Project::default();
    project.host("git config --global user.name 'Some \"Q\" One'; git config --global user.email one@example.test; git config --global credential.helper store");
    project.write("hello.c", "#include <stdio.h>\nint main(void) { puts(\"from c\"); }\n");
    project.write("hello.py", "import socket\ns = socket.create_server(('127.0.0.1', 0))\nsocket.create_connection(('localhost', s.getsockname()[1]))\nprint('from python')\n");
    project.write("Cargo.toml", "[package]\nname = \"small\"\nedition = \"2021\"\n[lib]\ndoctest = false\n");
    project.write("src/lib.rs", "#[test]\nfn adds() { assert_eq!(1 + 1, 2) }\n");

    let mut session = project.serve(&[]);
    assert_eq!(session.sh("cc hello.c -o hello; ./hello"), "from c\n");
    assert_eq!(project.host("./hello"), "from c\n");
    assert_eq!(session.sh("python3 hello.py"), "from python\n");
    assert_eq!(session.sh("node -p 'process.version'"), project.host("node --version"));
    assert!(session.sh("cargo test").contains("test adds ... ok"));
    session.sh("git init -q; git add hello.c; git commit -qm first; ! git config credential.helper");
    assert_eq!(project.host("git log --format='%an <%ae>'"), "Some \"Q\" One <one@example.test>\n");
    assert_eq!(session.sh("id -u; id -g; id -un; umask"), project.host("id -u; id -g; id -un; umask"));
}

/// A project whose home folder has a made-up cargo installation on `PATH`.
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
    let mut session = project.serve(&["--root"]);
    assert_eq!(session.sh("tool; cd; find . -type f | sort"), "one\n./.cargo/bin/tool\n./.gitconfig\n");
    assert_eq!(
        session.sh("ls -d /etc/shadow /etc/ssh /etc/machine-id /etc/ssl/private /var/log /root/* 2>/dev/null || true"),
        ""
    );
    assert_eq!(session.sh("echo 'echo changed' > ~/.cargo/bin/tool; tool; touch /usr/bin/planted"), "changed\n");
    // Not even beneath the overlay.
    let refusals = session.sh("mkdir /mnt; mount -t virtiofs tools /mnt; cd /mnt/0$HOME; ls -A . .cargo; not cat .netrc 2>/dev/null; rm .cargo/bin/tool 2>&1 || true");
    assert_eq!(refusals, ".:\n.cargo\n\n.cargo:\nbin\nrm: cannot remove '.cargo/bin/tool': Read-only file system\n");
    assert_eq!(project.host("tool; ! test -e /usr/bin/planted"), "one\n");
}

#[test]
fn a_toolchain_that_changes_on_the_host_restarts_the_vm_with_a_notice() {
    let project = project_with_toolchain();
    let mut session = project.serve(&[]);
    session.sh("tool; not type other 2>/dev/null; touch /tmp/first-vm");
    project.host("touch ~/unrelated ~/.cargo/bin/lock; rm ~/.cargo/bin/lock; ln ~/.cargo/bin/tool ~/another-name");
    assert_eq!(session.text("bash", json!({"command": "ls /tmp/first-vm"})), "/tmp/first-vm\n");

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

    let running = session.begin_until_ready("tool; echo ready; sleep 600");
    project.host("chmod -x ~/.cargo/bin/tool");
    assert!(session.finish(running)["error"]["message"].as_str().unwrap().contains("a toolchain changed on the host"));
}

mod slow {
    #[test]
    fn running_an_npm_script_wants_no_host() {
        let project = vmtool_tests::Project::default();
        project.write("package.json", r#"{"scripts": {"test": "sleep 3"}}"#);
        project.serve(&[]).allowed("npm test");
    }
}
