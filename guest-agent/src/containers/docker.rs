//! Starts the Docker daemon when its socket is first used, and again whenever it has ended.
//!
//! Until the daemon is ready and has its images, the socket is the agent's, and clients wait. The daemon's own socket then
//! takes its place.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::pin::Pin;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::net::{UnixListener, UnixStream};
use vmtool_protocol::guest::{DOCKER_PROGRAMS, DockerSetup};
use vmtool_protocol::socket::copy_bidirectional;
use vmtool_trace::OrTrace;

use super::{docker_api, find_program, mount_storage, runc_wrapper};
use crate::host_services::listen_for_all;
use crate::process::{self, CommandRunner};

const SOCKET: &str = "/run/docker.sock";
/// The path at which clients look for the socket. In most systems it is the same file.
const USUAL_SOCKET: &str = "/var/run/docker.sock";
/// The socket that the daemon makes.
const DAEMON_SOCKET: &str = "/run/vmtool/dockerd.sock";
const STORAGE: &str = "/var/lib/docker";
const LOG_FILE: &str = "/run/vmtool/dockerd.log";
const POLL_INTERVAL: Duration = Duration::from_millis(50);
const MAX_START_ATTEMPTS: usize = 4;
/// How long after a failed start the clients get the same error. One `docker` command connects several times.
const FAILURE_LIFETIME: Duration = Duration::from_secs(5);
/// How long a client that has found the agent's socket may still take to connect to it.
const HANDOVER_TIME: Duration = Duration::from_secs(5);

/// Ends when the daemon has exited.
type DaemonExit = Pin<Box<dyn Future<Output = ()> + Send>>;

/// Listens on the socket, and returns the programs that the guest lacks. `disk_root` is the disk for the storage.
pub fn enable(setup: DockerSetup, runner: Arc<CommandRunner>, disk_root: OwnedFd) -> io::Result<Vec<String>> {
    let listener = listen_for_all(SOCKET)?;
    if !Path::new(USUAL_SOCKET).exists() {
        fs::create_dir_all("/var/run").and_then(|()| symlink(SOCKET, USUAL_SOCKET))?;
    }
    let daemon = Daemon { setup, runner, disk_root, is_prepared: false };
    let missing = daemon.missing_programs().map(str::to_owned).collect();
    tokio::spawn(async { daemon.supervise(listener).await.ok_or_trace("supervise the Docker daemon") });
    Ok(missing)
}

struct Daemon {
    setup: DockerSetup,
    runner: Arc<CommandRunner>,
    disk_root: OwnedFd,
    /// Whether the steps that are needed only before the first start have been taken.
    is_prepared: bool,
}

impl Daemon {
    fn missing_programs(&self) -> impl Iterator<Item = &'static str> {
        DOCKER_PROGRAMS.into_iter().filter(|name| find_program(&self.setup.path, name).is_none())
    }

    async fn supervise(mut self, mut listener: UnixListener) -> io::Result<()> {
        let mut last_failure: Option<(Instant, String)> = None;
        loop {
            let (client, _) = listener.accept().await?;
            if let Some((_, message)) = last_failure.as_ref().filter(|(time, _)| time.elapsed() < FAILURE_LIFETIME) {
                tokio::spawn(docker_api::refuse(client, message.clone()));
                continue;
            }
            match self.start_patiently().await {
                Ok(exit) => {
                    tokio::spawn(hand_over(client, listener));
                    exit.await;
                    listener = listen_for_all(SOCKET)?;
                }
                Err(error) => {
                    let message = format!("vmtool cannot start Docker in the VM: {error}");
                    tokio::spawn(docker_api::refuse(client, message.clone()));
                    last_failure = Some((Instant::now(), message));
                }
            }
        }
    }

    /// The daemon gives containerd a fixed 15 seconds to start, which under emulation may do only once caches are warm.
    async fn start_patiently(&mut self) -> io::Result<DaemonExit> {
        for _ in 1..MAX_START_ATTEMPTS {
            match self.start().await {
                Err(error) if error.to_string().contains("timeout waiting for containerd") => {}
                outcome => return outcome,
            }
        }
        self.start().await
    }

    /// Starts the daemon, loads its images, and puts its socket in place.
    async fn start(&mut self) -> io::Result<DaemonExit> {
        let missing: Vec<_> = self.missing_programs().filter(|name| *name != "docker").collect();
        if !missing.is_empty() {
            let names = missing.join(", ");
            return Err(io::Error::other(format!("it lacks {names}; install Docker Engine and iptables")));
        }
        if !self.is_prepared {
            mount_storage(self.disk_root.as_fd(), STORAGE)?;
            process::delegate_all_controllers();
            self.is_prepared = true;
        }
        let mut exit: DaemonExit = Box::pin(self.runner.spawn_daemon(self.command()?)?);
        let get_ready = async {
            while !docker_api::is_ready(DAEMON_SOCKET).await {
                tokio::time::sleep(POLL_INTERVAL).await;
            }
            fs::set_permissions(DAEMON_SOCKET, Permissions::from_mode(0o666))?;
            for name in self.setup.images.clone() {
                let loaded = tokio::task::spawn_blocking(move || docker_api::load_image(DAEMON_SOCKET, &name)).await?;
                // The host has a note for the model if it was to blame, and Docker can still try to pull the image.
                if let Err(error) = loaded {
                    append_to_log(&format!("vmtool: {error}"));
                }
            }
            fs::rename(DAEMON_SOCKET, SOCKET)
        };
        tokio::select! {
            ready = get_ready => ready?,
            () = &mut exit => return Err(io::Error::other(format!("{} (see {LOG_FILE})", last_log_line()))),
        }
        Ok(exit)
    }

    fn command(&self) -> io::Result<Command> {
        let log = File::options().create(true).append(true).open(LOG_FILE)?;
        fs::set_permissions(LOG_FILE, Permissions::from_mode(0o644))?;
        // After a crash, these would name processes that are gone, or others that now have their ids.
        for stale in ["/var/run/docker.pid", "/var/run/docker/containerd/containerd.pid"] {
            fs::remove_file(stale).ok();
        }
        let mut command = Command::new("dockerd");
        command.arg(format!("--host=unix://{DAEMON_SOCKET}")).current_dir("/").env_clear().env("HOME", "/root");
        command.env("PATH", runc_wrapper::install(&self.setup)?).envs(&self.setup.trust_variables);
        command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
        Ok(command)
    }
}

/// Joins the clients that have connected to the agent's socket to the daemon's.
async fn hand_over(first_client: UnixStream, listener: UnixListener) {
    let mut next = Some(first_client);
    while let Some(client) = next {
        if let Some(daemon) = UnixStream::connect(SOCKET).await.ok_or_trace("connect to the Docker daemon") {
            tokio::spawn(copy_bidirectional(client, daemon));
        }
        next =
            tokio::time::timeout(HANDOVER_TIME, listener.accept()).await.ok().and_then(Result::ok).map(|(one, _)| one);
    }
}

fn append_to_log(line: &str) {
    let log = File::options().append(true).open(LOG_FILE);
    log.and_then(|mut log| io::Write::write_all(&mut log, format!("{line}\n").as_bytes()))
        .ok_or_trace("write to Docker's log");
}

/// Returns the daemon's last words.
fn last_log_line() -> String {
    let log = fs::read(LOG_FILE).unwrap_or_default();
    let log = String::from_utf8_lossy(&log);
    let from_failure = log.rfind("failed to start daemon").filter(|start| !log[*start..].contains("Starting up"));
    let words = from_failure.map_or(log.trim_end().lines().last().unwrap_or("it has exited"), |start| &log[start..]);
    words.split_whitespace().collect::<Vec<_>>().join(" ").chars().take(1000).collect()
}
