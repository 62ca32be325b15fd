//! Creates read-only copies of the host files that the client has named to the model, such as skills and logs.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use vmtool_protocol::guest::CopiedFile;

/// Writes `files`, whose contents arrive one after the other from the host's vsock `port`.
pub async fn receive(files: &[CopiedFile], port: u32) -> io::Result<()> {
    let mut host = BufReader::with_capacity(1 << 16, crate::sys::connect_to_host(port)?);
    for copy in files {
        let mut file = create_with_parents(Path::new(&copy.path))?;
        file.set_permissions(Permissions::from_mode(if copy.executable { 0o555 } else { 0o444 }))?;
        let mut content = (&mut host).take(copy.size);
        loop {
            let chunk = content.fill_buf().await?;
            if chunk.is_empty() {
                break;
            }
            file.write_all(chunk)?;
            let length = chunk.len();
            content.consume(length);
        }
    }
    Ok(())
}

/// Creates an empty file in place of any old one, along with its missing parent folders.
fn create_with_parents(path: &Path) -> io::Result<File> {
    let missing: Vec<_> = path.ancestors().skip(1).take_while(|folder| !folder.exists()).collect();
    for folder in missing.into_iter().rev() {
        fs::create_dir(folder)?;
        // The folder belongs to root, and the user must be able to enter it whatever the umask is.
        fs::set_permissions(folder, Permissions::from_mode(0o755))?;
    }
    // The file may be absent. After any other error, creating it fails.
    fs::remove_file(path).ok();
    File::create_new(path)
}
