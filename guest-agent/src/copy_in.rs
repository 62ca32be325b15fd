//! Read-only copies of the host files that the client has named to the model.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use vmtool_protocol::guest::CopiedFile;

pub async fn receive(files: &[CopiedFile], port: u32) -> io::Result<()> {
    let mut host = BufReader::with_capacity(1 << 16, crate::sys::connect_to_host(port)?);
    for wanted in files {
        let mut file = create(Path::new(&wanted.path))?;
        file.set_permissions(Permissions::from_mode(if wanted.executable { 0o555 } else { 0o444 }))?;
        let mut content = (&mut host).take(wanted.size);
        while let chunk @ [_, ..] = content.fill_buf().await? {
            file.write_all(chunk)?;
            let length = chunk.len();
            content.consume(length);
        }
    }
    Ok(())
}

fn create(path: &Path) -> io::Result<File> {
    let missing: Vec<_> = path.ancestors().skip(1).take_while(|folder| !folder.exists()).collect();
    for folder in missing.into_iter().rev() {
        fs::create_dir(folder)?;
        // Whatever the user's umask.
        fs::set_permissions(folder, Permissions::from_mode(0o755))?;
    }
    fs::remove_file(path).ok();
    File::create_new(path)
}
