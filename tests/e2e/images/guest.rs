//! An image as the root file system of a guest.

use serde_json::json;
use vmtool_tests::{Hosts, Project, Session, TOKEN};

use super::{image, in_home, project};

/// Calls each of the seven tools, which leaves the file `sub/note`.
pub fn assert_tools_work(session: &mut Session) {
    session.call("write", json!({"path": "sub/note", "content": "one\n"}));
    session.call("edit", json!({"path": "sub/note", "edits": [{"oldText": "one", "newText": "two"}]}));
    for (tool, arguments, expected) in [
        ("read", json!({"path": "sub/note"}), "two\n"),
        ("grep", json!({"pattern": "tw."}), "sub/note:1: two"),
        ("find", json!({"pattern": "not*"}), "sub/note"),
        ("ls", json!({"path": "sub"}), "note"),
        ("bash", json!({"command": "read word < sub/note; echo $word $PWD"}), "two /workspace\n"),
    ] {
        assert_eq!(session.text(tool, arguments), expected);
    }
}

#[test]
fn layers_become_the_root_with_the_images_environment_and_the_same_guards() {
    let mut project = project();
    let hosts = Hosts::start(&mut project);
    project.configure(&hosts.mapping(&["api.test"]));
    for (name, value) in [("FROM_IMAGE", "host"), ("PLAIN", "host"), ("JAVA_HOME", "/host")] {
        project.env.insert(name.into(), value.into());
    }
    project.write(".env", "A=b");
    let name = in_home(&project, "layout:layered");
    let mut session = project.serve(&["--image", &name, "--root", "--env", "BOTH=flag", "--secret", "TOKEN=api.test"]);
    assert_tools_work(&mut session);
    the_layers_are_merged_and_writable(&mut session);
    the_images_variables_win_over_the_hosts_but_not_over_flags(&mut session);
    a_network_secret_works_and_stays_hidden(&hosts, &mut session);
    the_guard_and_undo_work(&project, &mut session);
    the_vm_outlives_the_removal_of_its_image(&project, &mut session, &name);
}

fn the_layers_are_merged_and_writable(session: &mut Session) {
    let tree = "cd /data; find . | sort | xargs; cat replaced; stat -c '%U %g %a %h %Y' owned; test -p fifo; test owned -ef linked";
    assert_eq!(
        session.sh(tree),
        ". ./big ./fifo ./linked ./opaque ./opaque/new ./owned ./replaced\nupper\nservice 70000 2755 2 1000\n"
    );
    session.sh("seq 200000 | cmp - /data/big; test ! -e /usr/bin/python3; echo more >> /data/owned; rm /data/big");
}

fn the_images_variables_win_over_the_hosts_but_not_over_flags(session: &mut Session) {
    assert_eq!(session.sh("greet; echo $FROM_IMAGE/$BOTH/$PLAIN/$JAVA_HOME"), "greetings\na b=c/flag/host/\n");
}

fn a_network_secret_works_and_stays_hidden(hosts: &Hosts, session: &mut Session) {
    session.sh(r#"wget -qO- --header "Authorization: Bearer $TOKEN" http://api.test/echo"#);
    assert!(hosts.take_requests().contains(TOKEN) && !session.sh("env").contains(TOKEN));
}

fn the_guard_and_undo_work(project: &Project, session: &mut Session) {
    session.held("echo x > .envrc");
    project.host("test ! -e .envrc");
    session.sh("not cat .env; rm -r sub");
    project.run_vmtool("undo --yes").ok();
    assert_eq!(project.read("sub/note"), "two\n");
}

fn the_vm_outlives_the_removal_of_its_image(project: &Project, session: &mut Session, name: &str) {
    image(project, &["rm", name]).ok();
    session.sh("echo 3 > /proc/sys/vm/drop_caches; greet");
}

#[test]
fn a_root_of_musl_and_a_shell_has_all_seven_tools_and_takes_a_kept_disk() {
    let project = project();
    let options = ["--image", &in_home(&project, "layout:musl"), "--keep", "small"];
    let mut session = project.serve(&options);
    assert_tools_work(&mut session);
    assert_eq!(session.sh("hello > ~/kept; echo /bin/*"), "/bin/hello /bin/sh\n");
    drop(session);
    let mut session = project.serve(&options);
    assert_eq!(session.text("read", json!({"path": "~/kept"})), "linked with musl\n");
    drop(session);
    project.exec(&["--keep", "small"], "true").refused("layout:musl), and cannot be used with host tools");
}

#[test]
fn an_image_without_sudo_gets_the_built_in_one() {
    let project = project();
    let mut session = project.serve(&["--image", &in_home(&project, "layout:busybox")]);
    let script = "sudo -n id -u; sudo -u nobody id -u; A=1 sudo B=2 sh -c 'echo $A,$B,$HOME'; A=1 sudo -E sh -c 'echo $A'; sudo -i pwd";
    assert_eq!(session.sh(script), "0\n65534\n,2,/root\n1\n/root\n");
    assert_eq!(
        session.sh("not sudo missing; not sudo -u missing id"),
        "sudo: missing: command not found\nsudo: unknown user missing\n"
    );
}
