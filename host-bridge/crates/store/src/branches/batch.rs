//! Reads many objects through one `git cat-file --batch`.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};

use vmtool_base::stored;

use super::git::{self, Scratch};

const MAX_HEADER_SIZE: u64 = 8192;
/// How many times larger than its blob a checked-out file can be, as in UTF-32 with CRLF.
const MAX_GROWTH: u64 = 8;

/// A running `git cat-file`, which is stopped when this is dropped.
struct CatFile {
    child: Child,
    input: ChildStdin,
    output: BufReader<ChildStdout>,
}

impl CatFile {
    fn start(mut command: Command) -> io::Result<Self> {
        let mut child = git::spawn(command.stdin(Stdio::piped()).stdout(Stdio::piped()))?;
        let (input, output) = child.stdin.take().zip(child.stdout.take()).ok_or(io::ErrorKind::BrokenPipe)?;
        Ok(Self { child, input, output: BufReader::new(output) })
    }

    /// Sends a request, and returns the object's type and size, or `None` if it is missing.
    fn ask(&mut self, request: &[u8]) -> io::Result<Option<(String, u64)>> {
        self.input.write_all(request)?;
        let mut header = String::new();
        self.output.by_ref().take(MAX_HEADER_SIZE).read_line(&mut header)?;
        match header.split_whitespace().collect::<Vec<_>>()[..] {
            [_, "missing"] => Ok(None),
            [_, kind, size] => Ok(Some((kind.to_owned(), size.parse().map_err(io::Error::other)?))),
            _ => Err(stopped()),
        }
    }
}

impl Drop for CatFile {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}

fn stopped() -> io::Error {
    io::Error::other("git cat-file stopped unexpectedly")
}

/// Reads objects as they are stored.
pub struct ObjectReader(CatFile);

impl ObjectReader {
    pub fn new(scratch: &Scratch) -> io::Result<Self> {
        CatFile::start(scratch.files.command(&["cat-file", "--batch"], "")?).map(Self)
    }

    /// Passes the size and content of the object `id` to `consume`, if there is one of the type `kind`.
    pub fn stream<T>(
        &mut self,
        id: &str,
        kind: &str,
        consume: impl FnOnce(u64, &mut dyn Read) -> io::Result<T>,
    ) -> io::Result<Option<T>> {
        let Some((found_kind, size)) = self.0.ask(format!("{id}\n").as_bytes())? else { return Ok(None) };
        let mut content = self.0.output.by_ref().take(size);
        let result = (found_kind == kind).then(|| consume(size, &mut content)).transpose();
        io::copy(&mut content, &mut io::sink())?;
        self.0.output.read_exact(&mut [0]).map_err(|_| stopped())?;
        result
    }

    /// Returns the content of the object `id`, if it has the type `kind` and at most `limit` bytes.
    pub fn read(&mut self, id: &str, kind: &str, limit: u64) -> io::Result<Option<Vec<u8>>> {
        let read = |size, content: &mut dyn Read| {
            let mut bytes = Vec::new();
            if size <= limit { content.read_to_end(&mut bytes).map(|_| Some(bytes)) } else { Ok(None) }
        };
        Ok(self.stream(id, kind, read)?.flatten())
    }
}

/// Reads blobs as git would check them out, with converted line endings and encodings. No filter program is run.
pub struct CheckoutReader(CatFile);

impl CheckoutReader {
    /// Git reads the `.gitattributes` files in `work_tree`.
    pub fn new(scratch: &Scratch, work_tree: &Path) -> io::Result<Self> {
        let mut command = scratch.files.command(&["cat-file", "--batch", "--filters"], "")?;
        command.env("GIT_WORK_TREE", work_tree).current_dir(work_tree);
        CatFile::start(command).map(Self)
    }

    /// Returns what the blob `id`, whose content is `stored`, becomes at `path`.
    pub fn convert(&mut self, id: &str, stored: Vec<u8>, path: &Path) -> io::Result<Vec<u8>> {
        let path = path.as_os_str().as_bytes();
        if path.contains(&b'\n') || path.trim_ascii().is_empty() {
            return Ok(stored);
        }
        // Git reports the size before the conversion. So the end is marked by its answer to a second request, for a
        // name that the content cannot contain.
        let marker = format!("end-{}", stored::sha256_hex(&stored));
        self.0.ask(&[id.as_bytes(), b" ", path, b"\n", marker.as_bytes(), b"\n"].concat())?.ok_or_else(stopped)?;
        let end = format!("\n{marker} missing\n");
        let mut output = self.0.output.by_ref().take((stored.len() as u64 + MAX_HEADER_SIZE) * MAX_GROWTH);
        let mut content = Vec::new();
        while !content.ends_with(end.as_bytes()) {
            if output.read_until(b'\n', &mut content)? == 0 {
                return Err(stopped());
            }
        }
        content.truncate(content.len() - end.len());
        Ok(content)
    }
}
