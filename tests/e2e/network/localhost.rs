//! Names under `localhost`, which development servers use for their virtual hosts.

use vmtool_tests::shared_vm;

const SERVE_AND_FETCH: &str = r#"python3 -ISc '
import socket
with socket.create_server(("127.0.0.1", 0)) as server:
    print(socket.create_connection(("api.app.localhost", server.getsockname()[1])).getpeername()[0])
print(socket.getaddrinfo("App.Localhost.", 80, socket.AF_INET6)[0][4][0])'"#;

#[test]
fn every_name_under_localhost_is_the_guests_loopback() {
    let (_project, mut session) = shared_vm();
    assert!(session.allowed("getent hosts app.localhost").starts_with("::1 "));
    assert_eq!(session.allowed(SERVE_AND_FETCH), "127.0.0.1\n::1\n");
    session.denied("network-host", &["getent hosts localhost.denied.test"]);
}
