//! A stand-in for a remote machine: a second user's folders behind a real `sshd` on loopback.

use std::net::{TcpListener, TcpStream};
use std::process::{Child, Stdio};
use std::sync::Arc;

use crate::{Project, Relay, binary_folder, descendants, setting, wait_until};

/// An `sshd` whose logins get the environment of another [`Project`]. The server ends when this is dropped.
pub struct RemoteMachine {
    /// The user on the remote machine.
    pub project: Project,
    /// The ssh command that reaches it, for `--remote`.
    pub command: String,
    /// The relay between that command and the server.
    pub relay: Arc<Relay>,
    server: Child,
}

impl RemoteMachine {
    /// Starts the server, and configures `local` to use it. `config_lines` is the rest of `local`'s config.
    pub fn start(local: &Project, config_lines: &str) -> Self {
        let mut project = Project::default();
        project.env.insert("PATH".into(), format!("{}:{}", binary_folder().display(), setting("PATH")));
        let keys = project.outside("keys").display().to_string();
        project.host(&format!(
            "mkdir {keys}; for key in host user; do ssh-keygen -q -t ed25519 -N '' -f {keys}/$key; done"
        ));
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let env: Vec<_> = project.env.iter().map(|(name, value)| format!("{name}={value}")).collect();
        let config = format!(
            "ListenAddress {address}\nHostKey {keys}/host\nAuthorizedKeysFile {keys}/user.pub\nStrictModes no\nPidFile none\nSetEnv {}",
            env.join(" ")
        );
        project.write(format!("{keys}/config"), config);
        let program = project.host("PATH=$PATH:/usr/sbin command -v sshd");
        let server = project
            .command(program.trim())
            .args(["-D", "-f", &format!("{keys}/config")])
            .stdout(Stdio::null())
            .spawn()
            .unwrap();
        wait_until("sshd listens", 60, || TcpStream::connect(address).is_ok());

        let (relay, port) = Relay::start(address);
        let command = format!(
            "ssh -F none -i {keys}/user -o UserKnownHostsFile={keys}/known -o StrictHostKeyChecking=accept-new -o LogLevel=error -p {port} 127.0.0.1"
        );
        local.configure(&format!(
            "{config_lines}\n[projects.{:?}]\nremote = {command:?}\nremote-workspace = {:?}",
            local.workspace, project.workspace
        ));
        Self { project, command, relay, server }
    }

    /// Returns the id and command line of each vmtool and QEMU process on the remote machine.
    pub fn processes(&self) -> Vec<(u32, String)> {
        descendants(self.server.id())
            .into_iter()
            .filter(|(_, line)| line.contains("vmtool __") || line.contains("qemu"))
            .collect()
    }
}

impl Drop for RemoteMachine {
    fn drop(&mut self) {
        crate::kill_and_wait(&mut self.server);
    }
}
