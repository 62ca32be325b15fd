//! Turns the host's changes into requests to the agent.

use std::collections::BTreeMap;

use vmtool_protocol::bytes::Bytes;
use vmtool_protocol::guest::{Refresh, RefreshAction, StalePath};
use vmtool_share_fs::{FileKind, HostChange, HostChangeKind};

/// The most paths and names in one request to invalidate. The agent serves nothing else while it works through one.
const BATCH_SIZE: usize = 1024;

/// Formats a path as [`Refresh::path`] has it.
pub fn in_share(share: usize, path: &[u8]) -> Bytes {
    Bytes([format!("{share}/").as_bytes(), path].concat())
}

/// Returns the request that replays `change`.
pub fn refresh_for(change: &HostChange) -> Refresh {
    let action = match change.kind {
        HostChangeKind::Removed(FileKind::Folder) => RefreshAction::RemoveFolder,
        HostChangeKind::Removed(_) => RefreshAction::RemoveFile,
        HostChangeKind::Created(FileKind::File) => RefreshAction::CreateFile,
        HostChangeKind::Created(FileKind::Folder) => RefreshAction::CreateFolder,
        HostChangeKind::Created(FileKind::Symlink) => RefreshAction::CreateSymlink,
        HostChangeKind::Created(FileKind::Other) => RefreshAction::CreateOther,
        HostChangeKind::Stale => RefreshAction::DropCaches,
        HostChangeKind::Written => RefreshAction::AnnounceWrite,
        HostChangeKind::Attributes => RefreshAction::AnnounceAttributes,
    };
    Refresh { path: in_share(change.share, &change.path), action }
}

/// What is stale of one path: its own content, and which names in it.
#[derive(Default)]
struct StaleParts<'c> {
    drop_caches: bool,
    names: Vec<&'c [u8]>,
}

/// Gathers by folder what the sorted `changes` have made stale, and returns it in batches. A folder comes before its
/// entries.
pub fn stale_batches(changes: &[HostChange]) -> Vec<Vec<StalePath>> {
    let mut by_path: BTreeMap<(usize, &[u8]), StaleParts<'_>> = BTreeMap::new();
    for HostChange { share, path, kind, .. } in changes {
        match kind {
            HostChangeKind::Stale => by_path.entry((*share, path)).or_default().drop_caches = true,
            HostChangeKind::Created(_) | HostChangeKind::Removed(_) => {
                let mut parts = path.rsplitn(2, |byte| *byte == b'/');
                let (name, folder) = (parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
                by_path.entry((*share, folder)).or_default().names.push(name);
            }
            HostChangeKind::Written | HostChangeKind::Attributes => {}
        }
    }
    let mut batches: Vec<Vec<StalePath>> = Vec::new();
    let mut room = 0;
    for ((share, path), StaleParts { mut drop_caches, mut names }) in by_path {
        names.dedup();
        for part in names.chunks(BATCH_SIZE - 1).chain(names.is_empty().then_some(&[][..])) {
            let changed_names = Bytes(part.iter().flat_map(|name| name.iter().chain(b"/")).copied().collect());
            let stale = StalePath { path: in_share(share, path), drop_caches, changed_names };
            drop_caches = false;
            match batches.last_mut() {
                Some(batch) if part.len() < room => batch.push(stale),
                _ => {
                    batches.push(vec![stale]);
                    room = BATCH_SIZE;
                }
            }
            room -= part.len() + 1;
        }
    }
    batches
}

#[cfg(test)]
mod tests {
    use super::*;

    const CREATED: HostChangeKind = HostChangeKind::Created(FileKind::File);

    fn batches(changes: impl IntoIterator<Item = (String, HostChangeKind)>) -> Vec<Vec<(String, bool, String)>> {
        let change = |(path, kind): (String, _)| HostChange { share: 0, path: path.into(), kind, contradicts: true };
        let text = |bytes: Bytes| String::from_utf8(bytes.0).unwrap();
        let describe = |stale: StalePath| (text(stale.path), stale.drop_caches, text(stale.changed_names));
        let changes: Vec<_> = changes.into_iter().map(change).collect();
        stale_batches(&changes).into_iter().map(|batch| batch.into_iter().map(describe).collect()).collect()
    }

    #[test]
    fn names_are_gathered_under_their_folder_which_comes_first() {
        let changes = [
            ("", HostChangeKind::Stale),
            ("a", HostChangeKind::Removed(FileKind::File)),
            ("a", CREATED),
            ("a", HostChangeKind::Written),
            ("d/x", CREATED),
            ("e", CREATED),
            ("e", HostChangeKind::Stale),
        ];
        let expected = [("0/", true, "a/e/"), ("0/d", false, "x/"), ("0/e", true, "")];
        let expected = expected.map(|(path, drop, names)| (path.to_owned(), drop, names.to_owned()));
        assert_eq!(batches(changes.map(|(path, kind)| (path.to_owned(), kind))), [expected]);
    }

    #[test]
    fn a_huge_folder_is_split_without_losing_a_name() {
        let batches = batches((0..3000).map(|number| (format!("d/{number:04}"), CREATED)));
        let counts: Vec<_> = batches.concat().iter().map(|(_, _, names)| names.matches('/').count()).collect();
        assert_eq!((batches.len(), counts), (3, vec![1023, 1023, 954]));
    }
}
