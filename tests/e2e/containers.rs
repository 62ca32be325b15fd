//! Docker, Compose, Testcontainers and Podman, with the images that `tests/containers/make` makes.
//!
//! The daemons run only inside the VM.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::Path;

use serde_json::{Value, json};
use vmtool_tests::{Hosts, Project, Session, TOKEN, setting};

use crate::images::registry::Server;

const COMPOSE_FILE: &str = r#"
services:
  db:
    image: ${DATABASE}
    volumes: [data:/data]
  web:
    build: {context: web, args: [DATABASE]}
    depends_on: [db]
    ports: ["8080:80"]
    volumes: ["./site:/site"]
volumes:
  data:
"#;
const DOCKERFILE: &str = r#"
ARG DATABASE
FROM $DATABASE
RUN echo built > /built
CMD ["httpd", "-f", "-h", "/site"]
"#;
const COUNTER: &str = "#!/bin/sh\necho; cat /built /site/greeting; redis-cli -h db incr visits | { read n; echo $n; }";
const TESTCONTAINERS: &str = r#"
import socket, sys
from testcontainers.core.container import DockerContainer
from testcontainers.core.wait_strategies import LogMessageWaitStrategy
ready = LogMessageWaitStrategy("Ready to accept").with_startup_timeout(900)
with DockerContainer(sys.argv[1], docker_client_kw={"timeout": 900}).with_exposed_ports(6379).waiting_for(ready) as db:
    client = socket.create_connection((db.get_container_host_ip(), db.get_exposed_port(6379)))
    client.sendall(b"PING\r\n")
    print(client.recv(7))
"#;

fn tools() -> String {
    Path::new(&setting("VMTOOL_TEST_IMAGES")).with_file_name("containers").display().to_string()
}

fn engines_image() -> String {
    tools() + "/layout:engines"
}

/// Starts a registry that has the database's image. Also returns the image's name there.
fn registry(project: &Project) -> (Server, String) {
    project.host(&format!("ln -s {}/layout ~/layout", tools()));
    let registry = Server::registry(project, "");
    let name = registry.push(project, "database", "1", "");
    (registry, name)
}

/// Returns the options with which the guest reaches `registry` as `reg.test`, whose image is `reg.test/app:1`.
fn mapping(registry: &Server) -> String {
    format!("--map-host=reg.test:5000={}", registry.address)
}

/// Makes the guest's engines pull from `reg.test:5000` without TLS, and returns the image's name.
fn trust_registry(session: &mut Session) -> &'static str {
    session.sh(r#"sudo mkdir -p /etc/docker; echo '{"insecure-registries": ["reg.test:5000"]}' | sudo tee /etc/docker/daemon.json"#);
    "reg.test:5000/app:1"
}

fn get(port: u64, path: &str) -> String {
    let mut server = TcpStream::connect(format!("127.0.0.1:{port}")).unwrap();
    write!(server, "GET {path} HTTP/1.0\r\n\r\n").unwrap();
    let mut response = String::new();
    // A server that is not up yet gives an empty response or an error.
    server.read_to_string(&mut response).ok();
    response
}

#[test]
fn a_compose_project_with_a_database_is_built_and_reached_from_the_host() {
    let project = Project::default();
    let (registry, _) = registry(&project);
    for (path, text) in
        [("compose.yaml", COMPOSE_FILE), ("web/Dockerfile", DOCKERFILE), ("site/cgi-bin/count", COUNTER)]
    {
        project.write(path, text);
    }
    project.host("chmod +x site/cgi-bin/count; echo hello > site/greeting");
    let mut session =
        project.serve(&["--docker", "--image", &engines_image(), &mapping(&registry), "--publish=0:8080"]);
    let image = trust_registry(&mut session);
    session.sh(&format!(
        "test $(id -u) != 0; not test -e /var/run/docker.pid; DATABASE={image} docker compose up -d --build"
    ));

    let port = session.call("info", json!({}))["published"][0]["hostPort"].as_u64().unwrap();
    let mut response = String::new();
    vmtool_tests::wait_until("the web service reaches the database", 600, || {
        response = get(port, "/cgi-bin/count");
        response.trim_end().ends_with(|last: char| last.is_ascii_digit())
    });
    assert!(response.ends_with("built\nhello\n1\n"), "{response}");

    // The user's edit reaches the running container.
    project.write("site/greeting", "edited\n");
    session.sh("true");
    assert!(get(port, "/cgi-bin/count").ends_with("edited\n2\n"));

    // A command's timeout kills neither the daemon nor the containers.
    let timed_out = session.call("bash", json!({"command": "docker events", "timeout": 3}));
    assert_eq!(timed_out["timedOut"], true);
    assert!(get(port, "/cgi-bin/count").ends_with("\n3\n"));

    // What a container writes as root is the user's on the host, and can be undone.
    session.allowed(&format!(
        "docker run --rm --network none -v $PWD:/w {image} sh -c 'echo changed > /w/site/greeting; echo > /w/new'"
    ));
    assert_eq!(project.host("cat site/greeting; test -O new"), "changed\n");
    session.sh(&format!("DATABASE={image} docker compose down --timeout 0"));
    project.run_vmtool("undo --yes").ok();
    assert_eq!(project.host("cat site/greeting; test ! -e new"), "edited\n");
}

#[test]
fn containers_and_builds_get_the_networks_rules_placeholders_and_authority() {
    let mut project = Project::default();
    let (_registry, image) = registry(&project);
    let hosts = Hosts::start(&mut project);
    project.configure(&hosts.mapping(&["api.test"]));
    project.write("Dockerfile", format!("FROM {image}\nRUN curl -sS https://api.test/built"));
    let mut session =
        project.serve(&["--docker-image", &image, "--image", &engines_image(), "--secret=TOKEN=api.test"]);
    let script = format!(
        r#"docker build -q . >/dev/null; docker run -d --name box -e TOKEN {image} sleep 9999 >/dev/null
        docker exec box sh -c 'echo $TOKEN; curl -sS -H "Authorization: Bearer $TOKEN" https://api.test/run'"#
    );
    assert!(!session.sh(&script).contains(TOKEN));
    let requests = hosts.take_requests();
    assert!(requests.contains("/built") && requests.contains("/run") && requests.contains(TOKEN), "{requests}");
    let escape = format!("docker run --rm --privileged --network host {image} curl -sS https://denied.test");
    session.denied("network-host", &["docker exec box curl -sS https://denied.test", &escape]);
}

#[test]
fn a_cached_image_is_loaded_without_a_network_and_stays_on_a_kept_disk() {
    let project = Project::default();
    let (registry, image) = registry(&project);
    project.run_vmtool(&format!("image pull {image}")).ok();
    drop(registry);
    project.write("test.py", TESTCONTAINERS);
    let mut session = project.serve(&["--docker-image", &image, "--image", &engines_image(), "--keep=docker"]);
    // The reaper's image is in no registry here.
    let test =
        format!("TESTCONTAINERS_RYUK_DISABLED=true PYTHONPATH=/opt/python python3 test.py {image} 2>log || cat log");
    assert_eq!(session.allowed(&test), "b'+PONG\\r\\n'\n");
    // The reaper would use the socket in this way.
    let ping = "curl -sS --unix-socket /s http://docker/_ping; echo kept > /data/file";
    assert_eq!(
        session.allowed(&format!("docker run --rm -v /var/run/docker.sock:/s -v named:/data {image} sh -c '{ping}'")),
        "OK"
    );
    drop(session);

    let script = format!("docker info -f {{{{.Driver}}}}; docker run --rm -v named:/data {image} cat file");
    assert_eq!(
        project.exec(&["--docker", "--image", &engines_image(), "--keep=docker"], &script).ok(),
        "overlay2\nkept\n"
    );
}

#[test]
fn a_container_cannot_starve_the_agent_and_a_killed_daemon_comes_back() {
    let project = Project::default();
    let (_registry, image) = registry(&project);
    let mut session = project.serve(&["--docker-image", &image, "--image", &engines_image(), "--memory=768M"]);
    let mut run = |script: &str| -> Value {
        session.call("bash", json!({"command": format!("docker run --rm --network none {image} sh -c '{script}'")}))
    };
    for (script, note) in [("tail /dev/zero", "out of memory"), ("while :; do sleep 9999 & done", "out of processes")] {
        let result = run(script);
        assert!(result["isError"] == true && result.to_string().contains(note), "{result}");
    }
    session
        .sh("pid=$(cat /var/run/docker.pid); sudo sh -c \"kill -9 $pid\"; while test -e /proc/$pid; do sleep 1; done");
    // On the tuned kernel, which has no swap, Docker first warns that it cannot limit swap.
    assert!(session.allowed(&format!("docker run --rm --cpus 1 --memory 64m {image} echo again")).ends_with("again\n"));
}

#[test]
fn the_hosts_own_docker_programs_serve_too() {
    let mut project = Project::default();
    let (_registry, image) = registry(&project);
    project.env.insert("PATH".into(), format!("{}/host/bin:{}", tools(), setting("PATH")));
    project.configure(&format!("toolchains = ['{}/host']\ndocker-images = ['{image}']", tools()));
    let script = format!("docker run --rm -v $PWD:/w {image} sh -c 'ls /sys/class/net > /w/seen'");
    project.exec(&[], &script).ok();
    assert!(project.read("seen").starts_with("eth0\n"));
}

#[test]
fn podman_runs_as_root_with_its_default_network() {
    let mut project = Project::default();
    let (registry, _) = registry(&project);
    let hosts = Hosts::start(&mut project);
    project.configure(&hosts.mapping(&["api.test"]));
    let mut session = project.serve(&["--image", &engines_image(), &mapping(&registry)]);
    let script = "sudo podman pull -q --tls-verify=false reg.test:5000/app:1 >/dev/null
        sudo podman run --rm reg.test:5000/app:1 curl -sS -o /dev/null http://api.test/podman
        sudo podman info -f '{{.Store.GraphDriverName}} {{.Host.CgroupManager}}'";
    assert_eq!(session.sh(script), "overlay cgroupfs\n");
    assert!(hosts.take_requests().contains("/podman"));
}
