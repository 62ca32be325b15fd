//! Another machine: a second user's folders behind a real `sshd` on loopback, and a wire to it that can fail.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::path::Path;
use std::process::{Child, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use crate::{Project, descendants, setting, wait_until};

/// The server ends when this is dropped.
pub struct Far {
    /// The user there.
    pub project: Project,
    /// For `--remote`.
    pub command: String,
    /// What lies between ssh and the server.
    pub wire: Arc<Wire>,
    server: Child,
}

/// Its state.
#[derive(Default)]
pub struct Wire {
    /// In both directions.
    pub bytes: AtomicU64,
    /// Unless it is 0, connections close when `bytes` passes it.
    pub cut_at: AtomicU64,
    /// Connections stay open, and carry nothing.
    pub is_dead: AtomicBool,
}

impl Far {
    /// Also makes it the machine of `near`'s workspace, with `lines` as the rest of that config.
    pub fn start(near: &Project, lines: &str) -> Self {
        let mut project = Project::default();
        let binaries = Path::new(&setting("VMTOOL_BIN")).parent().unwrap().display().to_string();
        project.env.insert("PATH".into(), format!("{binaries}:{}", setting("PATH")));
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

        let (listener, wire) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::<Wire>::default());
        let command = format!(
            "ssh -F none -i {keys}/user -o UserKnownHostsFile={keys}/known -o StrictHostKeyChecking=accept-new -o LogLevel=error -p {} 127.0.0.1",
            listener.local_addr().unwrap().port()
        );
        let state = wire.clone();
        std::thread::spawn(move || {
            for (client, server) in
                listener.incoming().map_while(|client| client.ok().zip(TcpStream::connect(address).ok()))
            {
                for (from, to) in [(client.try_clone().unwrap(), server.try_clone().unwrap()), (server, client)] {
                    let wire = state.clone();
                    std::thread::spawn(move || wire.carry(from, to));
                }
            }
        });
        near.configure(&format!(
            "{lines}\n[projects.{:?}]\nremote = {command:?}\nremote-workspace = {:?}",
            near.workspace, project.workspace
        ));
        Self { project, command, wire, server }
    }

    /// The processes of vmtool and QEMU there.
    pub fn processes(&self) -> Vec<(u32, String)> {
        descendants(self.server.id())
            .into_iter()
            .filter(|(_, line)| line.contains("vmtool __") || line.contains("qemu"))
            .collect()
    }
}

impl Wire {
    fn carry(&self, mut from: TcpStream, mut to: TcpStream) {
        let mut chunk = [0; 16 << 10];
        to.set_nodelay(true).ok();
        while let Ok(count @ 1..) = from.read(&mut chunk) {
            let is_cut = (1..=self.bytes.fetch_add(count as u64, Relaxed)).contains(&self.cut_at.load(Relaxed));
            if is_cut || (!self.is_dead.load(Relaxed) && to.write_all(&chunk[..count]).is_err()) {
                break;
            }
        }
        if !self.is_dead.load(Relaxed) {
            from.shutdown(Shutdown::Both).and(to.shutdown(Shutdown::Both)).ok();
        }
    }
}

impl Drop for Far {
    fn drop(&mut self) {
        self.server.kill().and_then(|()| self.server.wait()).ok();
    }
}
