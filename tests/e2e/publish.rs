//! `vmtool publish`, which adds a port to a live session.

use std::io::Read;
use std::net::{TcpListener, TcpStream};

use vmtool_tests::Project;

const SERVER: &str = r#"python3 -ISc "
import socket
listener = socket.create_server(('127.0.0.1', 3000)); print('ready', flush=True)
listener.accept()[0].sendall(b'from the guest')""#;

#[test]
fn a_port_of_a_live_session_is_published_and_listed() {
    let project = Project::default();
    project.run_vmtool("publish 3000").refused("start one with --publish");
    let mut session = project.serve(&[]);
    session.begin_until_ready(SERVER);
    assert!(project.run_vmtool("publish").ok().contains("has no published port"));
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    project.run_vmtool(&format!("publish {}", taken.local_addr().unwrap().port())).refused("choose another");

    let published = project.run_vmtool("publish 0:3000").ok();
    let address = published.trim().strip_prefix("The VM's port 3000 is at http://").unwrap();
    let mut reply = String::new();
    TcpStream::connect(address).unwrap().read_to_string(&mut reply).unwrap();
    assert_eq!(reply, "from the guest");
    assert_eq!(project.run_vmtool(&format!("publish --session {}", session.id())).ok(), published);
}
