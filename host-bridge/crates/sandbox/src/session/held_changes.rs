//! Looks at the workspace's held changes. Clients ask after every turn, so the usual case, that there are none, is cheap.

use vmtool_settings::Settings;
use vmtool_share_fs::overlay::Overlay;
use vmtool_store::merge::{Diff, MergeError};
use vmtool_store::{held, held_overlay};

use crate::destination;

/// Returns how many changes are held. It blocks.
pub fn count(settings: &Settings) -> Result<usize, MergeError> {
    Ok(if is_empty(settings) { 0 } else { held::list(&destination(settings))?.files.len() })
}

/// Returns all held changes line by line. It blocks.
pub fn diff(settings: &Settings) -> Result<Diff, MergeError> {
    if is_empty(settings) { Ok(Diff::default()) } else { held::diff(&destination(settings), &[]) }
}

/// Whether it is certain that nothing is held. Unlike [`destination`], this does not gather the guard's rules.
fn is_empty(settings: &Settings) -> bool {
    let spec = held_overlay(settings.user(), settings.workspace());
    let changes = || Overlay::open(settings.workspace(), &spec)?.changes();
    !spec.folder.exists() || changes().is_ok_and(|changes| changes.entries.is_empty())
}
