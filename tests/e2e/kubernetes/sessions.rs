//! Sessions that go well.

use serde_json::{Value, json};
use vmtool_tests::{Namespace, Session, TOKEN, Terminal, run, wait_until};

use super::{end, exec, new_namespace, serve, vmtool};

/// A container beside vmtool's, which logs the `Authorization` header of each request to port 8080.
const LOGGING_SERVER: &str = r#"
spec:
  containers:
    - name: server
      image: images.test/vmtool:vmtool
      securityContext: { allowPrivilegeEscalation: false, capabilities: { drop: [ALL] } }
      command:
        - perl
        - -MIO::Socket::INET
        - -e
        - |
          $| = 1; $listener = IO::Socket::INET->new(LocalAddr => "127.0.0.1:8080", Listen => 5);
          while ($client = $listener->accept) {
            while (<$client>) { print if /^authorization/i; last if /^\r/ }
            print $client "HTTP/1.1 204 No Content\r\n\r\n"; close $client;
          }
    - name: vmtool
      env:
        - { name: VMTOOL_SECRET_UNUSED, value: meant-for-another-session }
"#;

#[test]
fn a_command_works_on_a_copy_of_the_project_and_its_changes_come_back() {
    let namespace = new_namespace();
    let project = &namespace.project;
    project.set_git_user();
    project.host(
        "git init -q; echo one > edited; echo x > removed; printf 'build\n.env\n' > .gitignore; git add .; git commit -qm first
        mkdir build; echo x > build/ignored; echo KEY=value > .env.local; head -c 3000000 /dev/urandom > big",
    );
    let outcome = exec(
        &namespace,
        "set -e; grep -q hypervisor /proc/cpuinfo; test ! -e build -a ! -e .env.local; sha256sum < big
        echo two >> edited; git rm -q removed; git commit -qam second; cp big copy; echo 'use it' > .envrc; exit 3",
    );
    assert_eq!((outcome.code, &outcome.stdout), (Some(3), &project.host("sha256sum < copy")), "{outcome:?}");
    for expected in ["not sent, because they are secret", "held until you accept", "downloaded "] {
        assert!(outcome.stderr.contains(expected), "{}", outcome.stderr);
    }
    namespace.assert_nothing_left();
    let requests = namespace.requests();
    assert_eq!(["create pods", "watch pods", "delete pods"].map(|request| requests[request]), [1; 3], "{requests:?}");

    let state = "git fsck --no-dangling; git log --format='%an %s'; git status --short; cat edited";
    assert_eq!(project.host(state), "A second\nA first\n?? .env.local\n?? big\n?? copy\none\ntwo\n");
    assert!(project.run_vmtool("held diff").ok().contains("+use it"));
    while project.run_vmtool("undo --yes").ok().contains("Done") {}
    assert_eq!(project.host(state), "A first\n?? .env.local\n?? big\none\n");
}

#[test]
fn the_status_of_a_pod_has_kvm_seccomp_and_landlock() {
    let namespace = new_namespace();
    let status: Value = serde_json::from_str(&vmtool(&namespace, "status --json --check").ok()).unwrap();
    assert_eq!((&status["machine"], &status["limits"]["memoryBytes"]), (&json!("kvm"), &json!(512 << 20)), "{status}");
    for layer in ["seccomp", "landlock"] {
        assert!(
            status["confinement"].as_array().unwrap().contains(&json!({"layer": layer, "active": true})),
            "{status}"
        );
    }
    assert!(status["probes"].as_array().is_some_and(|probes| !probes.is_empty()), "{status}");
    namespace.assert_nothing_left();
}

#[test]
fn a_live_session_can_be_reached_and_loses_nothing_to_a_conflict() {
    let mut namespace = new_namespace();
    namespace.project.env.insert("API".into(), "the-local-value-stays-here".into());
    namespace.admin(&format!("create secret generic tokens --from-literal api={TOKEN}"));
    let secrets =
        "secrets.API = 'tokens/api'\n[secrets.API]\nhosts = ['api.test']\n[secrets.ABSENT]\nhosts = ['api.test']";
    namespace.configure(&(namespace.template(LOGGING_SERVER) + secrets));
    let project = &namespace.project;
    project.set_git_user();
    project.host("git init -q; echo base > both; git add .; git commit -qm first");
    vmtool(&namespace, "download").refused("no pod of");

    let mut session = serve(&namespace, &["--map-host", "api.test:80=127.0.0.1:8080"]);
    let info = session.call("info", json!({}));
    let pod = info["pod"].as_str().unwrap();
    assert_eq!(info["machine"], "kvm");
    assert!(session.notices.concat().contains("add ABSENT = \"SECRET/KEY\""), "{:?}", session.notices);
    assert_eq!(vmtool(&namespace, "undo --yes").ok(), "There is nothing to undo.\n");
    the_pod_is_unprivileged(&namespace, pod);
    a_secret_is_used_but_stays_outside_the_guest(&namespace, &mut session, pod);
    commands_reach_the_sessions_pod(&namespace, &mut session, pod);

    session.sh("echo early > early");
    wait_until("the change is downloaded unasked", 600, || project.workspace.join("early").exists());
    project.host("echo mine > both; git commit -qam mine");
    session.sh("echo theirs > both; git commit -qam theirs; echo late > late");
    let printed = end(&namespace, session);
    namespace.assert_nothing_left();
    assert_eq!(project.host("cat both late; git log --format=%s"), "mine\nlate\nmine\nfirst\n");
    let archive = printed.split_once(" are in ").expect(&printed).1.split_once(';').unwrap().0;
    let recover = format!(
        "mkdir ../saved; tar -xf {archive} -C ../saved; git fetch -q ../saved; git log -1 --format=%s FETCH_HEAD"
    );
    assert_eq!(project.host(&format!("{recover}; cat ../saved/both")), "theirs\ntheirs\n");
    assert!(project.run_vmtool("status").ok().contains(archive));
}

fn the_pod_is_unprivileged(namespace: &Namespace, pod: &str) {
    let script = "id -u; test ! -e /var/run/secrets; grep -h -e CapEff -e Seccomp: /proc/self/status";
    assert_eq!(
        namespace.admin(&format!("exec {pod} -c vmtool -- sh -ec '{script}'")),
        "1000\nCapEff:\t0000000000000000\nSeccomp:\t2\n"
    );
}

fn a_secret_is_used_but_stays_outside_the_guest(namespace: &Namespace, session: &mut Session, pod: &str) {
    let seen = session.sh(
        r#"exec 3<>/dev/tcp/api.test/80; printf 'GET / HTTP/1.1\r\nHost: api.test\r\nAuthorization: Bearer %s\r\n\r\n' "$API" >&3
        head -n 1 <&3; env"#,
    );
    assert!(seen.contains("204") && seen.contains("\nAPI="), "{seen}");
    for hidden in [TOKEN, "the-local-value", "another-session", "KUBERNETES_"] {
        assert!(!seen.contains(hidden), "{seen}");
    }
    assert!(namespace.admin(&format!("logs {pod} -c server")).contains(&format!("Bearer {TOKEN}")));
}

fn commands_reach_the_sessions_pod(namespace: &Namespace, session: &mut Session, pod: &str) {
    let project = &namespace.project;
    project.write("sent", "from the host\n");
    vmtool(namespace, "upload").ok();
    session.sh("cp sent made; touch /tmp/mark");
    vmtool(namespace, &format!("download --pod {pod}")).ok();
    assert_eq!(project.read("made"), "from the host\n");

    assert!(vmtool(namespace, "log").ok().contains("cp sent made"));
    assert!(vmtool(namespace, "diff").ok().contains("+from the host"));
    assert!(
        vmtool(namespace, "undo --yes").ok().contains(&format!("vmtool undo --kubernetes {} --to", namespace.name))
    );
    session.sh("test ! -e made");
    let joined = ["run", "--kubernetes", &namespace.name, "--session", &session.id(), "--", "sh", "-c", "ls /tmp; env"];
    let seen = run(&mut project.vmtool(&joined)).ok();
    assert!(seen.contains("mark\n") && !seen.contains(TOKEN) && !seen.contains("another-session"), "{seen}");
    assert!(vmtool(namespace, "kubernetes list").ok().contains(&format!("{pod}  running")));
    assert!(vmtool(namespace, "kubernetes prune").ok().contains("Kept 1 "));
}

#[test]
fn a_shell_in_a_pod_works_in_a_local_fork() {
    let namespace = new_namespace();
    let project = &namespace.project;
    project.set_git_user();
    project.host("git init -q; seq 9 > file; git add .; git commit -qm first");
    project.exec(&["--fork", "try"], "echo earlier > earlier").ok();
    let terminal = Terminal::open(project);
    let usual = terminal.modes();
    terminal.enter(&format!("vmtool shell --fork try --kubernetes {}", namespace.name));
    terminal.wait_for_prompt("/workspace$");
    terminal.enter("echo $(cat earlier) $(stty size); sed -i 1s/1/pod/ file; git commit -qam pod; exit 7");
    terminal.assert_exit_code(7);
    assert!(terminal.screen().contains("earlier 30 100") && terminal.modes() == usual, "{}", terminal.screen());
    namespace.assert_nothing_left();

    assert_eq!(project.host("git status --short; git log --format=%s; sed -i 9s/9/host/ file"), "first\n");
    project.run_vmtool("fork merge try --yes").ok();
    assert_eq!(project.host("sed -n '1p;9p' file; git log --all --format=%s"), "pod\nhost\npod\nfirst\n");
}

#[test]
fn tool_and_mcp_work_in_a_pod_and_an_allowed_host_outlasts_it() {
    let namespace = new_namespace();
    let mut session = serve(&namespace, &[]);
    session.call("allowHost", json!({"host": "always.test:443", "scope": "project"}));
    assert_eq!(end(&namespace, session), "");
    let mut session = serve(&namespace, &[]);
    assert_eq!(session.call("info", json!({}))["allowedHosts"], json!(["always.test:443"]));
    drop(session);

    let mut client = crate::mcp::connect(&namespace.project, &["--kubernetes", &namespace.name], json!("legacy"));
    crate::mcp::call(&mut client, "write", json!({"path": "made", "content": "through mcp"}));
    drop(client);
    wait_until("the change is downloaded", 120, || namespace.project.workspace.join("made").exists());
    assert_eq!(vmtool(&namespace, r#"tool read {"path":"made"}"#).ok(), "through mcp\n");
}

#[test]
fn a_file_that_is_saved_during_the_upload_reaches_the_pod() {
    let namespace = new_namespace();
    let relay = namespace.add_relay();
    namespace.project.host("head -c 30000000 /dev/urandom > first; echo old > last");
    std::thread::scope(|scope| {
        scope.spawn(|| {
            wait_until("the first file is on its way", 600, || relay.byte_count() > 1_000_000);
            namespace.project.write("last", "new\n");
        });
        assert_eq!(exec(&namespace, "cat last").ok(), "new\n");
    });
}
