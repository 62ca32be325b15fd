//! Where each workspace's held changes are stored.

use std::io;
use std::path::Path;

use vmtool_base::stored;
use vmtool_base::user::{User, canonical_so_far};
use vmtool_share_fs::overlay::{Overlay, OverlayKind, OverlaySpec};

/// Returns the overlay that takes the held changes of the canonical path `workspace`. It may not exist yet.
pub fn held_overlay(user: &User, workspace: &Path) -> OverlaySpec {
    let folder = canonical_so_far(&user.state()).join("held").join(stored::file_name_for(workspace));
    OverlaySpec { folder, kind: OverlayKind::Held }
}

/// Like [`held_overlay`], and creates the overlay if it is missing.
pub fn create_held_overlay(user: &User, workspace: &Path) -> io::Result<OverlaySpec> {
    let spec = held_overlay(user, workspace);
    spec.folder.parent().map(stored::make_private_folder).transpose()?;
    Overlay::create(&spec.folder)?;
    Ok(spec)
}
