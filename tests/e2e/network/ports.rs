//! The host's connections to the guest, and the guest's clock.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::time::SystemTime;

use serde_json::{Value, json};
use vmtool_tests::{Project, Session, kill, wait_until};

/// Serves port 3000 over IPv4 and port 3001 over IPv6. Each sends back all that it has received, once that has ended.
const ECHO_SERVERS: &str = r#"python3 -ISc "
import socket, _thread
def serve(listener):
    while client := listener.accept()[0]:
        client.sendall(client.makefile('rb').read()); client.close()
four, six = socket.create_server(('127.0.0.1', 3000)), socket.create_server(('::1', 3001), family=socket.AF_INET6)
print('ready', flush=True); _thread.start_new_thread(serve, (four,)); serve(six)""#;

/// Sends `bytes` to a published port, and returns the reply.
fn exchange(published: &Value, bytes: &[u8]) -> Vec<u8> {
    let mut stream = TcpStream::connect(format!("127.0.0.1:{}", published["hostPort"])).unwrap();
    let mut reply = Vec::new();
    // If nothing listens in the guest, the connection is reset at some point, and the reply stays empty.
    if stream.write_all(bytes).is_ok() && stream.shutdown(Shutdown::Write).is_ok() {
        stream.read_to_end(&mut reply).ok();
    }
    reply
}

#[test]
fn a_host_port_that_is_taken_cannot_be_published() {
    let project = Project::default();
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    project.exec(&["--publish", &taken.local_addr().unwrap().port().to_string()], "true").refused("choose another");
}

#[test]
fn a_published_port_reaches_the_guests_loopback_in_each_vm_of_a_session() {
    let project = Project::default();
    let mut session = project.serve(&["--publish", "0:3000", "--root"]);
    let published = session.call("info", json!({}))["published"][0].clone();
    assert_eq!(exchange(&published, b"nobody listens"), b"");
    assert!(TcpStream::connect(format!("127.0.0.2:{}", published["hostPort"])).is_err());
    the_port_leads_to_the_new_vm_after_the_egress_process_dies(&mut session, &published);
    a_port_that_is_published_later_reaches_an_ipv6_server(&mut session);
    a_clock_that_falls_behind_catches_up_during_a_command(&mut session);
}

fn the_port_leads_to_the_new_vm_after_the_egress_process_dies(session: &mut Session, published: &Value) {
    let egress = session.helper_pid("__egress");
    kill(egress);
    wait_until("it is reaped", 60, || !std::fs::exists(format!("/proc/{egress}")).unwrap());
    session.begin_until_ready(ECHO_SERVERS);
    assert!(session.notices.last().unwrap().contains("a new VM was started"), "{:?}", session.notices);
    let bytes: Vec<u8> = (0..3_000_000u32).map(|index| index.to_le_bytes()[1]).collect();
    assert!(exchange(published, &bytes) == bytes);
}

fn a_port_that_is_published_later_reaches_an_ipv6_server(session: &mut Session) {
    assert_eq!(exchange(&session.call("publish", json!({"port": "0:3001"})), b"over IPv6"), b"over IPv6");
}

/// The clock falls behind when the host sleeps, and then no new call may come to correct it.
fn a_clock_that_falls_behind_catches_up_during_a_command(session: &mut Session) {
    let later = session.sh("start=$EPOCHSECONDS; date -s '-2 hours' >/dev/null
         for _ in $(seq 600); do [ $EPOCHSECONDS -lt $start ] || break; sleep .1; done; echo $EPOCHSECONDS");
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
    assert!(now.abs_diff(later.trim().parse().unwrap()) <= 2, "{later} at {now}");
}
