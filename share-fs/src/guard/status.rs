//! Tells the user what the guest gets of a path, so that they can decide whether to open it.

use std::path::Path;

use rustix::fs::FileType;
use serde::{Deserialize, Serialize};

use super::disk::GuardDisk;
use super::preview::Preview;
use super::rules::Rule;
use super::secrets::{Exposure, Secrets};
use super::stand_in::StandInKind;

/// What the guest gets of a path.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum SecretState {
    /// It is no secret from the guest, or does not exist.
    Open,
    /// It is a folder, in which each secret has its own state.
    Folder,
    /// It is a secret that the guest cannot read.
    Hidden,
    /// The guest reads a masked copy.
    Masked,
    /// The guest reads the version that git has, without the host's later changes.
    Committed,
    /// A `deny-read` pattern matches, so it cannot be opened.
    Denied,
    /// No share shows it.
    Unshared,
}

/// What the guest gets of a path, and what the user could give it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SecretStatus {
    /// Where the path leads, without symlinks. The guest may have chosen it, so it is untrusted text.
    pub path: String,
    /// What the guest gets now.
    pub state: SecretState,
    /// Whether it is hidden, and could be masked instead.
    pub can_mask: bool,
}

/// Returns the status of the file that `given` leads to. `is_shown` tells whether some share shows a path.
pub(super) fn inspect(
    secrets: &mut Secrets,
    disk: &GuardDisk,
    given: &Path,
    is_shown: impl Fn(&Path) -> bool,
) -> SecretStatus {
    let path = Preview::current(disk).resolve(Path::new("/"), given).end;
    let stat_of = |path: &Path| disk.stat(path).ok().flatten();
    secrets.note_secret_name(given);
    if !is_shown(&path) {
        // The guest can still be allowed to replace a symlink that leads out of the shares, unless that is a secret.
        let is_link_open = is_shown(given)
            && stat_of(given).is_none_or(|link| matches!(secrets.exposure(disk, given, &link), Exposure::Open));
        let state = if is_link_open { SecretState::Open } else { SecretState::Unshared };
        return SecretStatus { path: path.to_string_lossy().into_owned(), state, can_mask: false };
    }
    let mut can_mask = false;
    let state = match stat_of(&path) {
        Some(stat) if stat.identity.kind() == FileType::Directory => {
            if secrets.is_denied(&path) {
                SecretState::Denied
            } else {
                SecretState::Folder
            }
        }
        None => SecretState::Open,
        Some(stat) => match secrets.exposure(disk, &path, &stat) {
            Exposure::Open => SecretState::Open,
            Exposure::Hidden(Rule::DenyRead) => SecretState::Denied,
            Exposure::Hidden(_) => {
                can_mask = secrets.masked.stand_in(disk, &path, &stat).is_some();
                SecretState::Hidden
            }
            Exposure::StandIn(stand_in) if stand_in.kind == StandInKind::Masked => SecretState::Masked,
            Exposure::StandIn(_) => SecretState::Committed,
        },
    };
    SecretStatus { path: path.to_string_lossy().into_owned(), state, can_mask }
}
