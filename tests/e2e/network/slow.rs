//! Real clients, the host's resolver and proxy, and heavy traffic.

use serde_json::json;
use vmtool_tests::{Hosts, Project, Session, TOKEN, descendants, run, setting, status_field};

/// Returns a project in which `names` lead to the test servers. `more_config` continues its `[network]` table.
fn project_with(names: &[&str], more_config: &str) -> (Project, Hosts) {
    let mut project = Project::default();
    let hosts = Hosts::start(&mut project);
    project.configure(&(hosts.mapping(names) + more_config));
    (project, hosts)
}

/// Starts a session whose resolver knows only the hosts file `lines`, and asks no name server.
fn serve_with_hosts_file(project: &Project, lines: &str, options: &[&str]) -> Session {
    project.write(project.outside("home/hosts"), lines);
    project.write(project.outside("home/nsswitch.conf"), "hosts: files\n");
    let script =
        "mount --bind ~/hosts /etc/hosts; mount --bind ~/nsswitch.conf /etc/nsswitch.conf; exec \"$0\" serve \"$@\"";
    Session::start(project.in_namespace(script).args(options))
}

#[test]
fn package_managers_work_against_a_registry_that_they_cannot_publish_to() {
    let (project, hosts) = project_with(&["reg.test"], "allow-hosts = ['GET reg.test']");
    project.host(&format!(
        "cd {}; {}/tests/network/make-packages",
        hosts.folder.display(),
        setting("VMTOOL_TEST_SOURCE")
    ));
    project.write("package.json", r#"{"name": "mine", "version": "1.0.0"}"#);
    project.write(
        "Cargo.toml",
        "[package]\nname = 'mine'\nedition = '2021'\n[dependencies]\ntiny = { version = '1', registry = 'ours' }",
    );
    project.write("src/lib.rs", "");
    let mut session = project.serve(&[]);
    let npm = "npm --registry https://reg.test/files/npm/ --no-audit --no-update-notifier --silent";
    assert_eq!(session.allowed(&format!("{npm} install tiny; node -p 'require(\"tiny\")'")), "from npm\n");
    session.denied("network-request", &[&format!("{npm} publish --//reg.test/files/npm/:_authToken=made-up")]);
    for (index, installer) in ["/usr/bin/python3 -m pip --disable-pip-version-check", "uv pip"].iter().enumerate() {
        let script = format!(
            "{installer} install -q -i https://reg.test/files/simple --target t{index} tiny; python3 t{index}/tiny.py"
        );
        assert_eq!(session.allowed(&script), "from pip\n");
    }
    let fetch = "export CARGO_HOME=/tmp/cargo CARGO_REGISTRIES_OURS_INDEX=sparse+https://reg.test/files/crates/
                 cargo fetch -q; cat /tmp/cargo/registry/src/*/tiny-1.0.0/src/lib.rs";
    assert_eq!(session.allowed(fetch), "// from cargo\n");
    assert!(!hosts.take_requests().contains("PUT"));
}

#[test]
fn git_pushes_with_a_placeholder_to_a_remote_that_is_written_as_ssh() {
    // As in docs/network.md.
    let config = r#"[secrets.TOKEN]
hosts = ["git.test"]
[env.set]
GIT_CONFIG_COUNT = "2"
GIT_CONFIG_KEY_0 = "url.https://git.test/.insteadOf"
GIT_CONFIG_VALUE_0 = "git@git.test:"
GIT_CONFIG_KEY_1 = "credential.https://git.test.helper"
GIT_CONFIG_VALUE_1 = '!f() { echo username=x; echo "password=$TOKEN"; }; f'
"#;
    let (project, hosts) = project_with(&["git.test"], config);
    let repository = format!("{}/git/r.git", hosts.folder.display());
    project.host(&format!("git init -q --bare -b main {repository}"));
    let cloned = project.serve(&[]).allowed(
        "git clone -q git@git.test:git/r.git /tmp/one 2>/dev/null; cd /tmp/one
         head -c 3M /dev/urandom > big; git add big; git -c user.name=A -c user.email=a@example.test commit -qm pushed
         git push -q origin HEAD:main
         git -c credential.helper= clone -q https://x:$TOKEN@git.test/git/r.git /tmp/two; cmp big /tmp/two/big; git rev-parse HEAD",
    );
    assert_eq!(project.host(&format!("git -C {repository} rev-parse main")), cloned);
}

#[test]
fn each_runtime_trusts_the_session_and_streams_through_it() {
    let (project, hosts) = project_with(&["api.test", "other.test"], "[secrets.TOKEN]\nhosts = ['api.test']");
    project.write(
        "Get.java",
        "class Get { public static void main(String[] urls) throws Exception { for (var url : urls) new java.net.URL(url).openStream().transferTo(System.out); } }",
    );
    project.host("javac Get.java");
    let mut session = project.serve(&["--root"]);
    assert_eq!(session.allowed("java Get https://api.test/ https://other.test/"), "ok\nok\n");
    let strict = r#"python3 -c "import ssl,urllib.request as u; c=ssl.create_default_context(); c.verify_flags|=ssl.VERIFY_X509_STRICT; print(u.urlopen('https://api.test/',context=c).status)""#;
    assert_eq!(session.allowed(strict), "200\n");
    // Installing a package can rebuild the system's bundle, which must keep the distribution's authorities and ours.
    let count = "grep -c BEGIN /etc/ssl/certs/ca-certificates.crt";
    let rebuilt = session.allowed(&format!("update-ca-certificates --hooksdir /none &>/dev/null; {count}"));
    assert!(rebuilt.trim().parse::<u32>().unwrap() > project.host(count).trim().parse().unwrap(), "{rebuilt}");
    assert_eq!(session.allowed("date -s '-2 hours' >/dev/null; env -i curl -fsS https://api.test/"), "ok\n");

    // The last letter of "ping" is the first of the secret. The proxy must not hold it back to wait for the rest.
    let node = r#"for (const host of ["api", "other"]) console.log((await fetch(`https://${host}.test/`)).status);
        const socket = new WebSocket("wss://api.test/echo", { headers: { authorization: process.env.TOKEN } });
        socket.onopen = () => socket.send("ping");
        socket.onmessage = ({ data }) => data === "ping" ? socket.send("credentials") : socket.close(console.log(data === process.env.TOKEN));"#;
    project.write("client.mjs", node);
    assert_eq!(session.allowed("node client.mjs"), "200\n200\ntrue\n");

    for version in ["--http1.1", "--http2"] {
        let events = format!(
            "curl -NsS {version} https://api.test/events | {{ read one; curl -sS https://api.test/next; echo $one; cat; }}"
        );
        assert_eq!(session.allowed(&events), "data: one\n\ndata: two\n\n");
        let upload = format!(
            "head -c 32M /dev/urandom > /tmp/up; curl -sS {version} -T - https://api.test/md5 < /tmp/up | cmp - <(md5sum < /tmp/up)"
        );
        session.allowed(&upload);
        // A reply that was cut off must not pass for a whole one.
        session.sh(&format!("not curl -s {version} https://api.test/cut"));
    }
    assert!(!hosts.take_requests().contains(TOKEN));
}

#[test]
fn no_reply_loses_its_end_and_memory_stays_flat_under_load() {
    let (project, hosts) = project_with(&["api.test", "other.test"], "[secrets.TOKEN]\nhosts = ['api.test']");
    let sum = |size: u32| project.host(&format!("curl -sS http://{}/bytes/{size} | md5sum", hosts.address("http")));
    let mut session = project.serve(&[]);
    // One host is read by the proxy, and the other passes untouched. Without -k, an emulated curl takes a second
    // for each connection to load its certificates.
    for host in ["api.test", "other.test"] {
        let get =
            format!("curl -kfsS --no-progress-meter --http1.1 -H 'Connection: close' https://{host}/bytes/8388608");
        let script = format!(
            "cd $(mktemp -d); {get}?[1-50] -o 'one#1'; {get}?[1-20] -o 'many#1' -Z --parallel-immediate
             [ $(ls | wc -l) = 70 ]; for file in *; do md5sum < $file; done | sort -u; rm *"
        );
        assert_eq!(session.allowed(&script), sum(8 << 20));
    }
    let together = "curl -ksS --no-progress-meter --http1.1 -Z --parallel-immediate --parallel-max 200 \
        'https://api.test/together/200?[1-70]' 'https://other.test/together/200?[1-70]' 'http://api.test/together/200?[1-60]' | wc -l";
    assert_eq!(session.allowed(together), "200\n");
    let open_many = "for i in $(seq 600); do exec {fd}<>/dev/tcp/other.test/7; done";
    assert!(session.text("bash", json!({"command": format!("set -e; {open_many}")})).contains("rule network-limit"));
    drop(session);

    let mut session = project.serve(&[]);
    session.allowed("curl -fsS -o /dev/null https://api.test/bytes/33554432");
    let processes = [session.helper_pid("__egress"), session.child.id()];
    let peaks = || processes.map(|pid| status_field(pid, "VmHWM"));
    let before = peaks();
    assert_eq!(session.allowed("curl -fsS https://api.test/bytes/1073741824 | md5sum"), sum(1 << 30));
    assert!(
        peaks().iter().zip(before).all(|(after, before)| after - before < 8 << 10),
        "{before:?} then {:?} KiB",
        peaks()
    );
}

#[test]
fn the_hosts_resolver_is_used_and_a_live_session_can_be_opened_up() {
    let (project, hosts) = project_with(&[], "[secrets.TOKEN]\nhosts = ['api.test']");
    let [https, http] = ["https", "http"].map(|server| hosts.address(server));
    let url = |address: &str, scheme| format!("{scheme}://{}/", address.replace("127.0.0.1", "api.test"));
    let mut session =
        serve_with_hosts_file(&project, "127.0.0.1 api.test\n", &["--allow-host", &https, "--allow-host", &http]);
    let get = format!("curl -fsS -H \"Authorization: $TOKEN\" {}", url(&https, "https"));
    session.denied("network-host", &[&get]);
    run(&mut project.vmtool(&["allow", "*.test"])).ok();
    assert_eq!(session.allowed(&get), "ok\n");
    assert!(hosts.take_requests().contains(TOKEN));
    assert_eq!(session.allowed("getent hosts missing.test || echo none"), "none\n");

    // Plain HTTP gets the value only for a mapped host, whose traffic is known to stay on this machine.
    let over_http = session
        .text("bash", json!({"command": format!("curl -sS -H \"Authorization: $TOKEN\" {}", url(&http, "http"))}));
    assert!(over_http.starts_with("ok\n") && over_http.contains("its placeholder was sent unchanged"), "{over_http}");
    assert!(!hosts.take_requests().contains(TOKEN));

    // The whole VM is stopped for a while, as when the host sleeps.
    let waiting = session.begin_until_ready("echo ready; until [ -e woken ]; do sleep .1; done; sleep 2; date +%s");
    let vmm = session.helper_pid("__vmm");
    let pids: Vec<_> =
        descendants(vmm).into_iter().map(|(pid, _)| pid).chain([vmm]).map(|pid| pid.to_string()).collect();
    project.host(&format!("kill -STOP {0}; sleep 6; kill -CONT {0}; touch woken", pids.join(" ")));
    session.finish(waiting);
    let seconds = |text: String| text.lines().last().unwrap().parse::<u64>().unwrap();
    assert!(seconds(session.output(waiting)).abs_diff(seconds(project.host("date +%s"))) <= 2);
}

#[test]
fn the_hosts_proxy_and_its_authority_are_honoured() {
    let (mut project, hosts) = project_with(&[], "allow-hosts = ['*.test']");
    for name in ["https_proxy", "HTTP_PROXY"] {
        project.env.insert(name.into(), format!("http://me:made-up@{}", hosts.address("proxy")));
    }
    for options in [&[][..], &["--secret", "TOKEN=api.test"]] {
        let mut session = serve_with_hosts_file(&project, "", options);
        assert_eq!(
            session.allowed("curl -fsS https://api.test/ && curl -fsS http://api.test/; env | grep -i _proxy || true"),
            "ok\nok\n"
        );
        let expected = [443, 80].map(|port| format!("CONNECT api.test:{port} Basic bWU6bWFkZS11cA==\nGET api.test/\n"));
        assert_eq!(hosts.take_requests(), expected.concat());
        session.denied("network-upstream", &["curl -fsS https://other.test/"]);
        hosts.take_requests();
    }
}
