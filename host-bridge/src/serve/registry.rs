//! The folder that holds the control sockets of live sessions. Only their user can enter it.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::time::Duration;

use vmtool_base::helper;
use vmtool_base::stored::make_private_folder;
use vmtool_base::task::blocking;
use vmtool_base::user::User;
use vmtool_trace::OrTrace;

/// A socket that refuses connections is removed only if it is this old. A younger one may belong to a session that is
/// about to listen on it.
const MIN_STALE_AGE: Duration = Duration::from_secs(2);

/// Why the folder or one of its sockets could not be used.
#[derive(Debug, thiserror::Error)]
pub enum RegistryError {
    #[error("cannot use {} for sessions' sockets; remove it, or set XDG_RUNTIME_DIR", .0.display())]
    Folder(PathBuf, #[source] io::Error),
    #[error("there is no live session {0}; 'vmtool status' lists them")]
    NoSession(String),
}

/// The open folder of sockets.
pub struct Registry {
    path: PathBuf,
    folder: File,
}

/// A session's entry in the registry. Its janitor process removes the socket when this is dropped, or when the session
/// dies in any way.
pub struct Registration {
    janitor: Child,
}

impl Registry {
    /// Opens the folder, and creates it if need be. It must belong to the user, and is made private.
    pub fn open(user: &User) -> Result<Self, RegistryError> {
        let path = user.runtime();
        let open = || {
            make_private_folder(&path)?;
            let folder = File::options().read(true).custom_flags(libc::O_DIRECTORY | libc::O_NOFOLLOW).open(&path)?;
            let stat = folder.metadata()?;
            if stat.uid() != rustix::process::geteuid().as_raw() {
                return Err(io::Error::other("it belongs to another user"));
            }
            if stat.mode() & 0o077 != 0 {
                rustix::fs::fchmod(&folder, rustix::fs::Mode::RWXU)?;
            }
            Ok(folder)
        };
        match open() {
            Ok(folder) => Ok(Self { path, folder }),
            Err(error) => Err(RegistryError::Folder(path, error)),
        }
    }

    /// Returns the path of a session's socket. It goes through our descriptor, because a socket's path may have only
    /// 107 bytes.
    fn socket(&self, id: &str) -> PathBuf {
        format!("/proc/self/fd/{}/{id}.sock", self.folder.as_raw_fd()).into()
    }

    /// Creates the socket for the session `id`.
    pub fn register(&self, id: &str) -> Result<(UnixListener, Registration), RegistryError> {
        // This removes the sockets that dead sessions have left.
        self.live_sessions();
        let listen = || {
            // The janitor starts first, so that there is no moment at which a kill would leave the socket behind.
            let mut janitor = helper::self_command(helper::JANITOR_ROLE);
            janitor
                .arg(self.path.join(format!("{id}.sock")))
                .stdin(Stdio::piped())
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                // It must outlive a signal to the session's process group.
                .process_group(0);
            let registration = Registration { janitor: janitor.spawn()? };
            Ok((UnixListener::bind(self.socket(id))?, registration))
        };
        listen().map_err(|error| RegistryError::Folder(self.path.clone(), error))
    }

    /// Connects to the live session `id`.
    pub fn connect(&self, id: &str) -> Result<UnixStream, RegistryError> {
        let no_session = || RegistryError::NoSession(id.to_owned());
        if !id.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
            return Err(no_session());
        }
        UnixStream::connect(self.socket(id)).ok_or_trace("connect to the session").ok_or_else(no_session)
    }

    /// Connects to each live session, and removes the sockets of dead ones.
    pub fn live_sessions(&self) -> Vec<UnixStream> {
        let connect = |entry: fs::DirEntry| {
            let stat = entry.metadata().ok().filter(|stat| stat.file_type().is_socket())?;
            let connected = UnixStream::connect(self.socket(entry.file_name().to_str()?.strip_suffix(".sock")?));
            let is_refused = connected.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused);
            if is_refused && stat.modified().ok()?.elapsed().is_ok_and(|age| age > MIN_STALE_AGE) {
                fs::remove_file(entry.path()).ok_or_trace("remove a dead session's socket");
            }
            connected.ok()
        };
        fs::read_dir(&self.path).into_iter().flatten().flatten().filter_map(connect).collect()
    }
}

impl Registration {
    /// Like dropping it, but waits for the janitor off the runtime's thread.
    pub async fn remove(self) {
        blocking(move || drop(self)).await;
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // Waiting first closes its input, which tells it to remove the socket.
        self.janitor.wait().ok_or_trace("wait for the janitor");
    }
}

/// The janitor's main function. It removes `socket` when its input ends, which is at the latest when the session's
/// process does.
pub fn clean_up_after_session(socket: &Path) {
    io::copy(&mut io::stdin(), &mut io::sink()).ok_or_trace("wait for the session to end");
    fs::remove_file(socket).ok_or_trace("remove the session's socket");
}
