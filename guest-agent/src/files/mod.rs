//! Carries out the API's operations on files, with exact bytes and with the permissions of a chosen account.

mod archive;

use std::fs::{self, File, Permissions};
use std::io::{self, BufReader, Read, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::os::unix::net::UnixStream;
use std::path::Path;

use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;
use vmtool_protocol::error::{ErrorKind, kind_of_io};
use vmtool_protocol::files::{Entry, FileFailure, FileOperation, FileRequest, FileResult};

use crate::account::Account;
use crate::sys;
use archive::DeniedPaths;

const CHUNK_SIZE: usize = 256 << 10;
/// The most entries in a listing. More would exceed the limits of a response.
const MAX_ENTRIES: usize = 25_000;

/// Runs `request` on a thread of its own. `workdir` is the guest path of the workspace.
pub async fn access(
    request: FileRequest,
    usual_account: &Account,
    workdir: &str,
    cancel: CancellationToken,
) -> io::Result<Result<FileResult, FileFailure>> {
    // This comes before anything can fail, because the host waits until the stream has been opened and closed.
    let stream = request.port.map(sys::connect_to_host_blocking).transpose()?;
    let account = match usual_account.or_other(request.user.as_deref()) {
        Ok((account, _)) => account,
        Err(failure) => return Ok(Err(failure)),
    };
    let denied = DeniedPaths::new(&request.denied_paths, workdir)?;
    let (sender, outcome) = oneshot::channel();
    let mut stream = HostStream { stream, cancel: cancel.clone(), byte_count: 0 };
    std::thread::Builder::new().spawn(move || {
        let run = |()| carry_out(&request.operation, request.path.as_ref(), &denied, &mut stream);
        sender.send(account.switch_current_thread().and_then(run)).ok();
    })?;
    let outcome = outcome.await.map_err(io::Error::other)?;
    Ok(outcome.map_err(|error| {
        let kind = if cancel.is_cancelled() { ErrorKind::Aborted } else { kind_of_io(&error) };
        FileFailure { kind, message: error.to_string() }
    }))
}

/// An operation's input or output. It fails once the operation is cancelled.
struct HostStream {
    stream: Option<UnixStream>,
    cancel: CancellationToken,
    byte_count: u64,
}

impl HostStream {
    fn transfer(&mut self, step: impl FnOnce(&mut UnixStream) -> io::Result<usize>) -> io::Result<usize> {
        let count = step(self.stream.as_mut().ok_or(io::ErrorKind::NotConnected)?)?;
        self.byte_count += count as u64;
        if self.cancel.is_cancelled() { Err(io::Error::other("it was cancelled")) } else { Ok(count) }
    }
}

impl Read for HostStream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.transfer(|stream| stream.read(buffer))
    }
}

impl Write for HostStream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.transfer(|stream| stream.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn carry_out(
    operation: &FileOperation,
    path: &Path,
    denied: &DeniedPaths,
    host: &mut HostStream,
) -> io::Result<FileResult> {
    let mut result = FileResult::default();
    match operation {
        FileOperation::ReadFile => {
            let file = open_regular_file(path, File::options().read(true))?;
            io::copy(&mut BufReader::with_capacity(CHUNK_SIZE, file), host)?;
        }
        FileOperation::WriteFile { mode } => {
            create_parent(path)?;
            let mut options = File::options();
            options.write(true).create(true).truncate(true).mode(mode.unwrap_or(0o666));
            let mut file = open_regular_file(path, &mut options)?;
            mode.map(|mode| file.set_permissions(Permissions::from_mode(mode))).transpose()?;
            copy_in_large_pieces(host, &mut file)?;
        }
        FileOperation::ReadFolder => result.skipped = Some(archive::pack(path, denied, &mut *host)?),
        FileOperation::WriteFolder => archive::unpack(path, denied, &mut *host)?,
        FileOperation::Stat => {
            result.entry = Some(Entry::of(path.file_name().unwrap_or_default(), &path.symlink_metadata()?));
        }
        FileOperation::ListFolder => result.entries = Some(list(path)?),
        FileOperation::MakeFolder => fs::create_dir_all(path)?,
        FileOperation::Remove if path.symlink_metadata()?.is_dir() => {
            denied.check_tree(path)?;
            fs::remove_dir_all(path)?;
        }
        FileOperation::Remove => fs::remove_file(path)?,
        FileOperation::Rename { to } => {
            denied.check_tree(path)?;
            path.symlink_metadata().and_then(|_| create_parent(to.as_ref()))?;
            fs::rename(path, to)?;
        }
    }
    result.size = host.stream.is_some().then_some(host.byte_count);
    Ok(result)
}

/// Opens a file without blocking on a FIFO, and refuses anything but a regular file.
fn open_regular_file(path: &Path, options: &mut fs::OpenOptions) -> io::Result<File> {
    let file = options.custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)?;
    match file.metadata()?.file_type() {
        kind if kind.is_file() => Ok(file),
        kind if kind.is_dir() => Err(rustix::io::Errno::ISDIR.into()),
        _ => Err(io::Error::other("it is not a regular file")),
    }
}

fn create_parent(path: &Path) -> io::Result<()> {
    match path.parent().map_or(Ok(()), fs::create_dir_all) {
        // The next step reports this more clearly, as a part of the path that is no folder.
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        created => created,
    }
}

/// Copies with few writes, since each write to the workspace is a request to the host.
fn copy_in_large_pieces(from: &mut impl Read, to: &mut File) -> io::Result<()> {
    let mut piece = Vec::with_capacity(CHUNK_SIZE);
    while from.take(CHUNK_SIZE as u64).read_to_end(&mut piece)? > 0 {
        to.write_all(&piece)?;
        piece.clear();
    }
    Ok(())
}

fn list(folder: &Path) -> io::Result<Vec<Entry>> {
    let mut entries = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        match entry.metadata() {
            Ok(metadata) => entries.push(Entry::of(&entry.file_name(), &metadata)),
            // It has been removed since it was listed.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => return Err(error),
        }
        if entries.len() > MAX_ENTRIES {
            return Err(io::Error::other(format!("it has more than {MAX_ENTRIES} entries; list it with a command")));
        }
    }
    entries.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(entries)
}
