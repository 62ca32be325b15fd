//! The folder of live sessions' sockets, which only their user can enter.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::time::Duration;

use vmtool_base::helper;
use vmtool_base::stored::make_private_folder;
use vmtool_base::task::blocking;
use vmtool_base::user::User;

/// A socket this young may belong to a session that is about to listen on it.
const SETTLING_TIME: Duration = Duration::from_secs(2);

#[derive(Debug, thiserror::Error)]
pub enum RegistryError {
    #[error("cannot use {} for sessions' sockets; remove it, or set XDG_RUNTIME_DIR", .0.display())]
    Folder(PathBuf, #[source] io::Error),
    #[error("there is no live session {0}; 'vmtool status' lists them")]
    NoSession(String),
}

pub struct Registry {
    path: PathBuf,
    folder: File,
}

/// A listening session. Dropping it, or dying in any way, removes its socket.
pub struct Registration {
    janitor: Child,
}

impl Registry {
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
        open()
            .map(|folder| Self { path: path.clone(), folder })
            .map_err(|error| RegistryError::Folder(path.clone(), error))
    }

    /// Through our descriptor, as a socket's path may have only 107 bytes.
    fn socket(&self, id: &str) -> PathBuf {
        format!("/proc/self/fd/{}/{id}.sock", self.folder.as_raw_fd()).into()
    }

    pub fn register(&self, id: &str) -> Result<(UnixListener, Registration), RegistryError> {
        self.live_sessions();
        let listen = || {
            // First the janitor, so that there is no moment at which a kill would leave the socket behind.
            let mut janitor = helper::ourselves(helper::JANITOR_ROLE);
            janitor
                .arg(self.path.join(format!("{id}.sock")))
                .stdin(Stdio::piped())
                .stdout(Stdio::null())
                .stderr(Stdio::null());
            let registration =
                Registration { janitor: std::os::unix::process::CommandExt::process_group(&mut janitor, 0).spawn()? };
            Ok((UnixListener::bind(self.socket(id))?, registration))
        };
        listen().map_err(|error| RegistryError::Folder(self.path.clone(), error))
    }

    pub fn connect(&self, id: &str) -> Result<UnixStream, RegistryError> {
        let is_id = id.bytes().all(|byte| byte.is_ascii_alphanumeric());
        is_id
            .then(|| UnixStream::connect(self.socket(id)).ok())
            .flatten()
            .ok_or_else(|| RegistryError::NoSession(id.to_owned()))
    }

    /// Connects to each live session, and removes the sockets of dead ones.
    pub fn live_sessions(&self) -> Vec<UnixStream> {
        let reach = |entry: fs::DirEntry| {
            let stat = entry.metadata().ok().filter(|stat| stat.file_type().is_socket())?;
            let connected = UnixStream::connect(self.socket(entry.file_name().to_str()?.strip_suffix(".sock")?));
            let is_refused = connected.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused);
            if is_refused && stat.modified().ok()?.elapsed().is_ok_and(|age| age > SETTLING_TIME) {
                fs::remove_file(entry.path()).ok();
            }
            connected.ok()
        };
        fs::read_dir(&self.path).into_iter().flatten().flatten().filter_map(reach).collect()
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
        // Waiting closes its input first.
        self.janitor.wait().ok();
    }
}

/// The janitor's whole life: its input ends when the session's process does.
pub fn clean_up_after_session(socket: &Path) {
    io::copy(&mut io::stdin(), &mut io::sink()).ok();
    fs::remove_file(socket).ok();
}
