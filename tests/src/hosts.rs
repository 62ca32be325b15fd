//! The `*.test` hosts: servers on loopback, with a certificate authority of their own.

use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, Stdio};

use serde_json::Value;

use crate::{Project, setting};

/// The value of the secret `TOKEN`. It is made up.
pub const TOKEN: &str = "ghp_madeUpRealValue0123456789abcdefABCDEF";
const NAMES: [&str; 5] = ["api.test", "other.test", "reg.test", "git.test", "denied.test"];

/// The servers of `tests/network/servers.mjs`. They end when this is dropped.
pub struct Hosts {
    /// The folder whose `files/` and `git/` they serve.
    pub folder: PathBuf,
    child: Child,
    ports: Value,
}

impl Hosts {
    /// Starts the servers. It also sets `TOKEN` in the project's environment, and makes the project trust them.
    pub fn start(project: &mut Project) -> Self {
        let folder = project.outside("hosts");
        let make_certificate = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2";
        project.host(&format!(
            "mkdir {0}; cd {0}
             {make_certificate} -subj /CN=authority -addext keyUsage=keyCertSign -keyout ca-key.pem -out ca.pem
             {make_certificate} -subj /CN=hosts -CA ca.pem -CAkey ca-key.pem -addext basicConstraints=CA:FALSE \
                 -addext subjectAltName=DNS:{1} -keyout key.pem -out cert.pem",
            folder.display(),
            NAMES.join(",DNS:")
        ));
        let mut command = project.command("node");
        command.arg(setting("VMTOOL_TEST_SOURCE") + "/tests/network/servers.mjs").arg(&folder).env("GIT_TOKEN", TOKEN);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let ports = BufReader::new(child.stdout.take().unwrap()).lines().next().expect("the servers did not start");
        project.env.insert("SSL_CERT_FILE".into(), folder.join("ca.pem").display().to_string());
        project.env.insert("TOKEN".into(), TOKEN.into());
        Self { folder, child, ports: serde_json::from_str(&ports.unwrap()).unwrap() }
    }

    /// Returns the address of the server `https`, `http`, `h2c`, `echo`, `banner` or `proxy`.
    pub fn address(&self, server: &str) -> String {
        format!("127.0.0.1:{}", self.ports[server])
    }

    /// Returns a `[network]` table that maps each of `names` to the servers: HTTPS and HTTP on their usual ports, h2c on
    /// 81, echo on 7, and on 25 a server that sends a banner first.
    pub fn mapping(&self, names: &[&str]) -> String {
        let servers = [(443, "https"), (80, "http"), (81, "h2c"), (7, "echo"), (25, "banner")];
        let map = |name| servers.map(|(port, server)| format!("{name}:{port}={}", self.address(server)));
        format!("[network]\nmap-hosts = {:?}\n", names.iter().flat_map(map).collect::<Vec<_>>())
    }

    /// Returns a line for each request since the last call: the method, host and path, and any credentials.
    pub fn take_requests(&self) -> String {
        let log = self.folder.join("requests");
        let requests = std::fs::read_to_string(&log).unwrap();
        std::fs::write(log, "").unwrap();
        requests.trim_start().to_owned()
    }
}

impl Drop for Hosts {
    fn drop(&mut self) {
        // Waiting closes its input, which ends it.
        self.child.wait().ok();
    }
}
