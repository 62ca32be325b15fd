//! The rules of the three-way merge for one path, as plain functions.
//!
//! The *base* is what the file was when the overlay took it, *ours* is the workspace's file now, and *theirs* is the
//! overlay's.

use super::lines;
use super::version::{Version, is_same};

/// What becomes of the workspace's file.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Decision {
    /// It stays as it is.
    Leave,
    Remove,
    /// It gets their content, and these permissions.
    Take(u32),
    SetPermissions(u32),
    /// It gets the changes of both sides, if they can be combined, and these permissions.
    Combine(u32),
    Conflict(&'static str),
}

/// Decides by the three versions, each of which is `None` if there is no file.
pub fn decide(base: Option<&Version>, ours: Option<&Version>, theirs: Option<&Version>) -> Decision {
    if is_same(base, theirs) {
        return Decision::Leave;
    }
    match (base, ours, theirs) {
        (_, None, None) => Decision::Leave,
        (Some(base), Some(ours), None) if base.is_folder() && ours.is_folder() => Decision::Remove,
        (_, Some(_), None) if is_same(base, ours) => Decision::Remove,
        (_, Some(_), None) => Decision::Conflict("it was deleted, and you have changed it"),
        (Some(base), None, Some(theirs)) if base.is_folder() && theirs.is_folder() => Decision::Leave,
        (Some(base), None, Some(theirs)) if base.is_folder() == theirs.is_folder() => {
            Decision::Conflict("it was changed, and you have deleted it")
        }
        (_, None, Some(theirs)) => Decision::Take(theirs.permissions()),
        (_, Some(ours), Some(theirs)) => decide_between(base, ours, theirs),
    }
}

/// Decides for a path at which both sides have something.
fn decide_between(base: Option<&Version>, ours: &Version, theirs: &Version) -> Decision {
    let is_unchanged = |side: &Version| base.is_some_and(|base| base.has_content_of(side));
    let permissions = match base {
        _ if ours.kind() != theirs.kind() => theirs.permissions(),
        Some(base) if base.kind() == theirs.kind() => {
            let changed_bits = base.permissions() ^ theirs.permissions();
            ours.permissions() & !changed_bits | theirs.permissions() & changed_bits
        }
        _ => ours.permissions(),
    };
    if ours.has_content_of(theirs) || is_unchanged(theirs) {
        if ours.kind() != theirs.kind() || permissions == ours.permissions() {
            Decision::Leave
        } else {
            Decision::SetPermissions(permissions)
        }
    } else if is_unchanged(ours) {
        Decision::Take(permissions)
    } else if base.is_none() {
        Decision::Conflict("both sides have created it")
    } else if base.is_some_and(Version::is_file) && ours.is_file() && theirs.is_file() {
        Decision::Combine(permissions)
    } else {
        Decision::Conflict("both sides have changed it")
    }
}

/// Returns the index of the version that `content` is closest to, and of the earlier one on a tie.
///
/// `versions` are a file's contents from the oldest on, and `None` where it did not exist.
pub fn closest(versions: &[Option<Vec<u8>>], content: &[u8]) -> usize {
    let distance = |index: &usize| lines::distance(versions[*index].as_deref().unwrap_or_default(), content);
    (0..versions.len()).min_by_key(distance).unwrap_or_default()
}

/// Returns `theirs` with the edits put back that it lacks, of those that led from one of the `earlier` versions to `base`.
/// Returns `None` if it lacks none, or has changed those lines itself.
///
/// A stale copy can be closest to the base all the same, if most of the base's difference from git is older than the fork.
pub fn with_lost_edits(earlier: &[Option<Vec<u8>>], base: &[u8], theirs: &[u8]) -> Option<Vec<u8>> {
    let mut restored = earlier.iter().flatten().filter_map(|earlier| lines::combine(earlier, base, theirs).ok());
    restored.find(|restored| lines::distance(base, restored) < lines::distance(base, theirs))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn file(content: &str, permissions: u32) -> Option<Version> {
        let empty = Version { mode: 0o100_000 | permissions, size: 0, mtime: (0, 0), sha256: None };
        Some(empty.with_content(content.as_bytes()))
    }

    fn folder(permissions: u32) -> Option<Version> {
        Some(Version { mode: 0o040_000 | permissions, size: 0, mtime: (0, 0), sha256: None })
    }

    fn decision(base: Option<Version>, ours: Option<Version>, theirs: Option<Version>) -> Decision {
        decide(base.as_ref(), ours.as_ref(), theirs.as_ref())
    }

    #[test]
    fn a_change_of_one_side_wins() {
        assert_eq!(decision(file("a", 0o644), file("a", 0o644), file("b", 0o644)), Decision::Take(0o644));
        assert_eq!(decision(file("a", 0o644), file("b", 0o644), file("a", 0o644)), Decision::Leave);
        assert_eq!(decision(file("a", 0o644), file("a", 0o644), None), Decision::Remove);
        assert_eq!(decision(None, None, folder(0o700)), Decision::Take(0o700));
    }

    #[test]
    fn the_same_change_on_both_sides_is_no_conflict() {
        assert_eq!(decision(file("a", 0o644), file("b", 0o644), file("b", 0o644)), Decision::Leave);
        assert_eq!(decision(None, file("b", 0o600), file("b", 0o644)), Decision::Leave);
        assert_eq!(decision(file("a", 0o644), None, None), Decision::Leave);
    }

    #[test]
    fn modes_merge_apart_from_content() {
        assert_eq!(decision(file("a", 0o644), file("a", 0o755), file("b", 0o644)), Decision::Take(0o755));
        assert_eq!(decision(file("a", 0o644), file("b", 0o644), file("a", 0o755)), Decision::SetPermissions(0o755));
        assert_eq!(decision(file("a", 0o644), file("b", 0o640), file("c", 0o744)), Decision::Combine(0o740));
    }

    #[test]
    fn a_file_that_was_only_touched_is_unchanged() {
        let touched = file("a", 0o644).map(|version| Version { mtime: (9, 9), ..version });
        assert_eq!(decision(file("a", 0o644), touched, None), Decision::Remove);
    }

    #[test]
    fn changes_that_exclude_each_other_conflict() {
        for (base, ours, theirs) in [
            (file("a", 0o644), file("b", 0o644), None),
            (file("a", 0o644), None, file("b", 0o644)),
            (None, file("a", 0o644), file("b", 0o644)),
            (None, file("a", 0o644), folder(0o755)),
            (file("a", 0o644), file("b", 0o644), folder(0o755)),
        ] {
            assert!(matches!(decision(base, ours, theirs), Decision::Conflict(_)));
        }
    }

    #[test]
    fn a_file_that_a_killed_merge_has_half_replaced_is_no_conflict() {
        assert_eq!(decision(file("a", 0o644), None, folder(0o755)), Decision::Take(0o755));
    }

    #[test]
    fn the_closest_version_is_the_base_and_the_earlier_on_a_tie() {
        let versions = [Some(b"a\nb\n".to_vec()), Some(b"a\nb\nuser\n".to_vec())];
        assert_eq!(closest(&versions, b"fork\na\nb\n"), 0);
        assert_eq!(closest(&versions, b"fork\na\nb\nuser\n"), 1);
        assert_eq!(closest(&[Some(b"a\n".to_vec()), Some(b"b\n".to_vec())], b"c\n"), 0);
    }

    #[test]
    fn an_edit_that_a_stale_copy_lacks_is_put_back() {
        let committed = [Some(b"a\nb\nc\n".to_vec())];
        let base = b"1\n2\n3\na\nb\nuser\nc\n";
        let restored = with_lost_edits(&committed, base, b"1\n2\n3\na\nb\nc\nfork\n");
        assert_eq!(restored.unwrap(), b"1\n2\n3\na\nb\nuser\nc\nfork\n");
        assert_eq!(with_lost_edits(&committed, base, b"1\n2\n3\na\nb\nuser\nc\nfork\n"), None);
    }
}
