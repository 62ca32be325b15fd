//! Writes a cached image as an archive that `docker load` takes.
//!
//! The cache has only the result of an image's layers, so the archive has one layer, and the image gets another id.

use std::io::{self, Write};

use ring::digest::{Context, SHA256};
use serde_json::json;
use tar::{Builder, Header};
use vmtool_base::text::hex;

use super::{Image, disk};
use crate::arch::OCI_ARCHITECTURE;

const LAYER_FILE: &str = "layer.tar";
const CONFIG_FILE: &str = "config.json";

impl Image {
    /// Returns the comment that the archive gives the image, by which a daemon's copy of it is recognised.
    pub fn archive_comment(&self) -> String {
        format!("a copy of {}, from vmtool", self.record.id)
    }

    /// Writes the archive, in which the image has the name under which it was pulled.
    pub fn write_docker_archive(&self, output: impl Write) -> io::Result<()> {
        // The layer's size must precede it, so the disk is read twice.
        let mut layer = Measurement { digest: Context::new(&SHA256), size: 0 };
        disk::write_tar(&self.disk, &mut layer)?;
        let config = json!({
            "architecture": OCI_ARCHITECTURE,
            "os": "linux",
            "created": humantime::format_rfc3339_seconds(self.record.pulled).to_string(),
            "comment": self.archive_comment(),
            "config": self.record.run_config,
            "rootfs": {"type": "layers", "diff_ids": [format!("sha256:{}", hex(layer.digest.finish()))]},
            "history": [{"comment": self.archive_comment()}],
        });
        let manifest = json!([{"Config": CONFIG_FILE, "RepoTags": [self.record.name], "Layers": [LAYER_FILE]}]);

        let mut archive = Builder::new(output);
        for (name, document) in [("manifest.json", manifest), (CONFIG_FILE, config)] {
            let text = document.to_string();
            archive.append(&header(name, text.len() as u64)?, text.as_bytes())?;
        }
        archive.get_mut().write_all(header(LAYER_FILE, layer.size)?.as_bytes())?;
        // A tar archive is a whole number of blocks, so it needs no padding.
        disk::write_tar(&self.disk, archive.get_mut())?;
        archive.finish()
    }
}

fn header(name: &str, size: u64) -> io::Result<Header> {
    let mut header = Header::new_gnu();
    header.set_path(name)?;
    header.set_mode(0o644);
    header.set_size(size);
    header.set_cksum();
    Ok(header)
}

/// A sink that hashes and counts its bytes.
struct Measurement {
    digest: Context,
    size: u64,
}

impl Write for Measurement {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.digest.update(bytes);
        self.size += bytes.len() as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
