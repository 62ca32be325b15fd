//! Reaches the user's private keys, which this process never reads. They are in the user's agent, or in files that a
//! short-lived `ssh-agent` loads.

use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;
use std::{fs, io};

use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use vmtool_base::helper;
use vmtool_settings::Settings;
use vmtool_ssh_filter::{PublicKey, message};
use vmtool_trace::OrTrace;

use super::client_config::openssh_command;

/// The longest reply that is read from an agent. It is OpenSSH's own limit.
const MAX_REPLY_SIZE: usize = 256 << 10;
/// How long an agent may take. It may wait for the user to confirm, or to touch a security key.
const REPLY_TIMEOUT: Duration = Duration::from_secs(120);
const KEYGEN_TIMEOUT: Duration = Duration::from_secs(10);
const PRIVATE_KEY_START: &[u8; 10] = b"-----BEGIN";
/// What runs under the short-lived agent. It loads the files in its arguments, prints the socket's path, and ends the
/// agent when its own input ends.
const LOAD_FILES: &str = r#"ssh-add -q -- "$@" </dev/null; echo "$SSH_AUTH_SOCK"; read -r _; kill "$SSH_AGENT_PID""#;

/// The keys that the user's ssh would use for one purpose.
pub struct Keyring {
    /// The socket of the user's agent.
    pub agent: Option<PathBuf>,
    /// The key files. One that needs a passphrase is of use only if its key is in the agent.
    pub files: Vec<PathBuf>,
    /// If given, no other key is used.
    pub only: Option<Vec<PublicKey>>,
}

/// Why a keyring has made no signature.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SignFailure {
    /// It does not have the key.
    NoKey,
    /// The agent that has the key did not sign.
    Declined,
}

impl Keyring {
    /// Returns the public keys.
    pub async fn keys(&self, settings: &Settings) -> Vec<PublicKey> {
        let agents = [self.connect_to_users_agent().await, self.load_files(settings).await];
        let mut keys = Vec::new();
        for mut agent in agents.into_iter().flatten() {
            keys.extend(agent.keys().await.into_iter().filter(|key| self.may_use(key)));
        }
        keys
    }

    /// Passes `request` on to the agent that has `key`, after `binding`. Returns the reply, which holds a signature.
    pub async fn sign(
        &self,
        settings: &Settings,
        key: &PublicKey,
        binding: Option<&[u8]>,
        request: &[u8],
    ) -> Result<Vec<u8>, SignFailure> {
        if !self.may_use(key) {
            return Err(SignFailure::NoKey);
        }
        let sign_with = async |agent: Option<AgentConnection>| agent?.sign_if_held(key, binding, request).await;
        let reply = match sign_with(self.connect_to_users_agent().await).await {
            Some(reply) => reply,
            None => sign_with(self.load_files(settings).await).await.ok_or(SignFailure::NoKey)?,
        };
        if message::is_signature(&reply) { Ok(reply) } else { Err(SignFailure::Declined) }
    }

    fn may_use(&self, key: &PublicKey) -> bool {
        self.only.as_ref().is_none_or(|only| only.iter().any(|one| one.has_same_private_key(key)))
    }

    async fn connect_to_users_agent(&self) -> Option<AgentConnection> {
        let socket = UnixStream::connect(self.agent.as_ref()?).await.ok_or_trace("connect to the user's ssh agent")?;
        Some(AgentConnection { socket, _process: None })
    }

    /// Starts an agent with the key files. It ends when the connection is dropped.
    async fn load_files(&self, settings: &Settings) -> Option<AgentConnection> {
        let private = |file: &PathBuf| if is_public_file(file) { file.with_extension("") } else { file.clone() };
        let files: Vec<_> = self.files.iter().map(private).filter(|file| file.is_file()).collect();
        if files.is_empty() {
            return None;
        }
        let mut command = tokio::process::Command::from(openssh_command(settings, "ssh-agent").ok()?);
        command.args(["sh", "-c", LOAD_FILES, "sh"]).args(files);
        // The terminal belongs to Pi, so no passphrase is asked for.
        command.env("SSH_ASKPASS", "false").env("SSH_ASKPASS_REQUIRE", "force");
        let start = async {
            let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
            let mut path = String::new();
            BufReader::new(process.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?).read_line(&mut path).await?;
            let socket = UnixStream::connect(path.trim_end()).await?;
            io::Result::Ok(AgentConnection { socket, _process: Some(process) })
        };
        start.await.ok_or_trace("start an ssh agent for the key files")
    }
}

/// A connection to an agent.
struct AgentConnection {
    socket: UnixStream,
    /// The process that keeps a short-lived agent alive until its input is closed.
    _process: Option<tokio::process::Child>,
}

impl AgentConnection {
    /// Sends one request, and returns the reply. It is empty if there is none.
    async fn ask(&mut self, request: &[u8]) -> Vec<u8> {
        let exchange = async {
            self.socket.write_all(&message::with_length(request)).await?;
            read_message(&mut self.socket, MAX_REPLY_SIZE).await
        };
        let reply = tokio::time::timeout(REPLY_TIMEOUT, exchange).await.map_err(io::Error::from).flatten();
        reply.ok_or_trace("ask an ssh agent").unwrap_or_default()
    }

    async fn keys(&mut self) -> Vec<PublicKey> {
        message::parse_key_list(&self.ask(message::LIST_KEYS).await).unwrap_or_default()
    }

    /// Returns the reply to `request`, or `None` if the agent does not have `key`.
    async fn sign_if_held(&mut self, key: &PublicKey, binding: Option<&[u8]>, request: &[u8]) -> Option<Vec<u8>> {
        if !self.keys().await.contains(key) {
            return None;
        }
        if let Some(binding) = binding {
            // Only OpenSSH's agent knows this request, so a failure means nothing.
            self.ask(binding).await;
        }
        Some(self.ask(request).await)
    }
}

/// Reads one message of the agent protocol. One that is longer than `limit` is an error of the kind `InvalidData`.
pub async fn read_message(stream: &mut (impl AsyncRead + Unpin), limit: usize) -> io::Result<Vec<u8>> {
    let length = stream.read_u32().await? as usize;
    if length > limit {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut message = vec![0; length];
    stream.read_exact(&mut message).await?;
    Ok(message)
}

fn is_public_file(file: &Path) -> bool {
    file.extension().is_some_and(|extension| extension == "pub")
}

/// Returns the public key of a key file, which may hold either half. It blocks.
pub fn public_key_of(settings: &Settings, file: &Path) -> Option<PublicKey> {
    let public_file = if is_public_file(file) { file.to_owned() } else { file.with_added_extension("pub") };
    if let Some(key) = fs::read_to_string(public_file).ok().and_then(|line| PublicKey::from_line(&line)) {
        return Some(key);
    }
    let mut start = [0; PRIVATE_KEY_START.len()];
    io::Read::read_exact(&mut fs::File::open(file).ok()?, &mut start).ok()?;
    let line = if start == *PRIVATE_KEY_START {
        let mut command = openssh_command(settings, "ssh-keygen").ok()?;
        helper::output_with_timeout(command.args(["-y", "-P", "", "-f"]).arg(file), KEYGEN_TIMEOUT).ok()?
    } else {
        fs::read(file).ok()?
    };
    PublicKey::from_line(&String::from_utf8_lossy(&line))
}
