//! A layer that shows only chosen paths of a share, and the folders that lead to them.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Component, Path};

use rustix::fs::FileType;
use rustix::io::Errno;

use super::{Layer, Operation};

/// How much is shown at and below a path. If a path is given several, the last in this order wins.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Visibility {
    WorldReadable,
    Everything,
    Hidden,
}

/// What adding a path does to the folders above it.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Ancestors {
    Shown,
    Unchanged,
}

/// A layer that shows chosen paths. It is a tree with one node for each path component.
///
/// The deepest setting on the way to a path decides, except that nothing below a hidden path is shown.
#[derive(Debug, Default)]
pub struct View {
    visibility: Option<Visibility>,
    /// Whether this folder must be shown, because something below it is or because it was chosen as a bare folder.
    has_shown_descendant: bool,
    children: BTreeMap<OsString, View>,
}

impl View {
    /// Shows `path` and all below it.
    pub fn show(&mut self, path: &Path) {
        self.insert(path, Visibility::Everything);
    }

    /// Shows what any user of the host could read at and below `path`.
    pub fn show_world_readable(&mut self, path: &Path) {
        self.insert(path, Visibility::WorldReadable);
    }

    /// Shows the folder `path`, but nothing in it.
    pub fn show_bare_folder(&mut self, path: &Path) {
        self.node_for(path, Ancestors::Shown).has_shown_descendant = true;
    }

    /// Hides `path` and all below it, whatever else is shown.
    pub fn hide(&mut self, path: &Path) {
        self.insert(path, Visibility::Hidden);
    }

    fn insert(&mut self, path: &Path, visibility: Visibility) {
        let ancestors = if visibility == Visibility::Hidden { Ancestors::Unchanged } else { Ancestors::Shown };
        let node = self.node_for(path, ancestors);
        node.visibility = node.visibility.max(Some(visibility));
    }

    /// Returns the node for `path`, creating it if needed.
    fn node_for(&mut self, path: &Path, ancestors: Ancestors) -> &mut View {
        let mut node = self;
        for component in path.components() {
            if let Component::Normal(name) = component {
                node.has_shown_descendant |= ancestors == Ancestors::Shown;
                node = node.children.entry(name.to_owned()).or_default();
            }
        }
        node
    }

    /// Returns the visibility that applies to `path`, and its own node if it has one.
    fn find(&self, path: &Path) -> (Option<Visibility>, Option<&View>) {
        let mut visibility = self.visibility;
        let mut node = self;
        for name in path {
            match node.children.get(name) {
                Some(child) if visibility != Some(Visibility::Hidden) => {
                    visibility = child.visibility.or(visibility);
                    node = child;
                }
                _ => return (visibility, None),
            }
        }
        (visibility, Some(node))
    }
}

impl Layer for View {
    fn hides_files(&self) -> bool {
        true
    }

    fn shows(&self, path: &Path, mode: u32) -> bool {
        let kind = FileType::from_raw_mode(mode);
        let (visibility, node) = self.find(path);
        match (visibility, kind) {
            (Some(Visibility::Hidden), _) => false,
            (_, FileType::Directory) if node.is_some_and(|node| node.has_shown_descendant) => true,
            (None, _) => false,
            (Some(Visibility::Everything), _) | (_, FileType::Symlink) => true,
            (_, FileType::RegularFile) => mode & 0o004 != 0,
            (_, FileType::Directory) => mode & 0o005 == 0o005,
            _ => false,
        }
    }

    fn may_show(&self, path: &Path) -> bool {
        !matches!(self.find(path), (None, None))
    }

    fn fixed_listing(&self, folder: &Path) -> Option<Vec<OsString>> {
        match self.find(folder) {
            (None, Some(node)) => Some(node.children.keys().cloned().collect()),
            _ => None,
        }
    }

    fn permits(&self, operation: Operation<'_>) -> Result<(), Errno> {
        // A folder with settings below it must stay in place, or moving it would uncover its hidden parts.
        let is_unrestricted = |path: &Path| match self.find(path) {
            (Some(Visibility::Everything), node) => node.is_none_or(|node| node.children.is_empty()),
            _ => false,
        };
        let permitted = match operation {
            Operation::Modify(path) => self.find(path).0 == Some(Visibility::Everything),
            Operation::Create(path) | Operation::Remove(path) => is_unrestricted(path),
            Operation::Rename(from, to) | Operation::Link(from, to) => is_unrestricted(from) && is_unrestricted(to),
        };
        if permitted { Ok(()) } else { Err(Errno::ACCESS) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FILE: u32 = libc::S_IFREG;
    const FOLDER: u32 = libc::S_IFDIR;

    fn view() -> View {
        let mut view = View::default();
        view.show_world_readable(Path::new("/usr"));
        view.show(Path::new("/home/u/.cargo/bin"));
        view.hide(Path::new("/usr/src/project"));
        view.show(Path::new("/usr/src/project/bin"));
        view.hide(Path::new("/var/state"));
        view
    }

    #[test]
    fn shows_only_what_was_chosen_and_the_way_to_it() {
        for (path, mode, shown) in [
            ("usr/bin/cc", FILE | 0o755, true),
            ("usr/lib/secret", FILE | 0o640, false),
            ("usr/lib/private", FOLDER | 0o751, false),
            ("usr/lib/socket", libc::S_IFSOCK | 0o777, false),
            ("usr2", FOLDER | 0o755, false),
            ("home/u", FOLDER | 0o700, true),
            ("home/u/.cargo", FILE | 0o644, false),
            ("home/u/.cargo/bin/cargo", FILE | 0o700, true),
            ("home/u/.cargo/credentials.toml", FILE | 0o644, false),
            ("usr/src/project", FOLDER | 0o755, false),
            ("usr/src/project/bin/tool", FILE | 0o755, false),
            ("var", FOLDER | 0o755, false),
        ] {
            assert_eq!(view().shows(Path::new(path), mode), shown, "{path}");
        }
    }

    #[test]
    fn lists_a_bare_folder_without_reading_it() {
        assert_eq!(view().fixed_listing(Path::new("home/u")), Some(vec![".cargo".into()]));
        assert_eq!(view().fixed_listing(Path::new("usr/src")), None);
    }

    fn view_with_hidden_path() -> View {
        let mut view = View::default();
        view.show(Path::new(""));
        view.hide(Path::new("a/secret"));
        view
    }

    #[test]
    fn a_hidden_path_cannot_be_created() {
        let view = view_with_hidden_path();
        assert!(view.permits(Operation::Create(Path::new("a/other"))).is_ok());
        assert!(view.permits(Operation::Create(Path::new("a/secret"))).is_err());
    }

    #[test]
    fn a_folder_above_a_hidden_path_cannot_be_moved() {
        let view = view_with_hidden_path();
        assert!(view.permits(Operation::Rename(Path::new("a"), Path::new("b"))).is_err());
    }
}
