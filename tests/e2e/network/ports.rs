//! The host's connections to the guest, and the guest's clock.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::time::SystemTime;

use serde_json::{Value, json};
use vmtool_tests::{Project, kill, wait_until};

use super::process_of;

const ECHO_SERVERS: &str = r#"python3 -ISc "
import socket, _thread
def serve(listener):
    while client := listener.accept()[0]:
        client.sendall(client.makefile('rb').read()); client.close()
four, six = socket.create_server(('127.0.0.1', 3000)), socket.create_server(('::1', 3001), family=socket.AF_INET6)
print('ready', flush=True); _thread.start_new_thread(serve, (four,)); serve(six)""#;

fn exchange(published: &Value, bytes: &[u8]) -> Vec<u8> {
    let (mut stream, mut reply) =
        (TcpStream::connect(format!("127.0.0.1:{}", published["hostPort"])).unwrap(), Vec::new());
    stream
        .write_all(bytes)
        .and_then(|()| stream.shutdown(Shutdown::Write))
        .and_then(|()| stream.read_to_end(&mut reply))
        .ok();
    reply
}

#[test]
fn a_published_port_reaches_the_guests_loopback_in_each_vm_of_a_session() {
    let project = Project::default();
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    project.exec(&["--publish", &taken.local_addr().unwrap().port().to_string()], "true").refused("choose another");

    let mut session = project.serve(&["--publish", "0:3000", "--root"]);
    let first = session.call("info", json!({}))["published"][0].clone();
    assert_eq!(exchange(&first, b"nobody listens"), b"");
    assert!(TcpStream::connect(format!("127.0.0.2:{}", first["hostPort"])).is_err());

    // A VM whose network has died is replaced like any other.
    let egress = process_of(&session, "__egress");
    kill(egress);
    wait_until("it is reaped", 60, || !std::fs::exists(format!("/proc/{egress}")).unwrap());
    session.begin_until_ready(ECHO_SERVERS);
    assert!(session.notices.last().unwrap().contains("a new VM was started"), "{:?}", session.notices);
    let bytes: Vec<u8> = (0..3_000_000u32).map(|index| index.to_le_bytes()[1]).collect();
    assert!(exchange(&first, &bytes) == bytes);
    assert_eq!(exchange(&session.call("publish", json!({"port": "0:3001"})), b"over IPv6"), b"over IPv6");

    // As after the host has slept, and with no call in between to correct it.
    let later = session.sh("start=$EPOCHSECONDS; date -s '-2 hours' >/dev/null
         for _ in $(seq 600); do [ $EPOCHSECONDS -lt $start ] || break; sleep .1; done; echo $EPOCHSECONDS");
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
    assert!(now.abs_diff(later.trim().parse().unwrap()) <= 2, "{later} at {now}");
}
