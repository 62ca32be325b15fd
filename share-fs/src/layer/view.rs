//! Shows a few chosen paths of a share, and the bare folders that lead to them.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Component, Path};

use rustix::fs::FileType;
use rustix::io::Errno;

use super::{Layer, Operation};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Rule {
    WorldReadable,
    Everything,
    Hidden,
}

/// A tree of rules. The deepest rule on the way to a path decides, except that nothing under a hidden path shows.
#[derive(Debug, Default)]
pub struct View {
    rule: Option<Rule>,
    /// Something below is shown, so this folder must be too.
    leads_on: bool,
    children: BTreeMap<OsString, View>,
}

impl View {
    /// Shows `path` and all below it.
    pub fn show(&mut self, path: &Path) {
        self.insert(path, Rule::Everything);
    }

    /// Shows what any user of the host could read at and below `path`.
    pub fn show_world_readable(&mut self, path: &Path) {
        self.insert(path, Rule::WorldReadable);
    }

    /// Shows the folder `path`, but nothing in it.
    pub fn show_bare_folder(&mut self, path: &Path) {
        self.place_of(path, true).leads_on = true;
    }

    /// Hides `path` and all below it, whatever else is shown.
    pub fn hide(&mut self, path: &Path) {
        self.insert(path, Rule::Hidden);
    }

    fn insert(&mut self, path: &Path, rule: Rule) {
        let place = self.place_of(path, rule != Rule::Hidden);
        place.rule = place.rule.max(Some(rule));
    }

    fn place_of(&mut self, path: &Path, is_shown: bool) -> &mut View {
        let mut place = self;
        for component in path.components() {
            if let Component::Normal(name) = component {
                place.leads_on |= is_shown;
                place = place.children.entry(name.to_owned()).or_default();
            }
        }
        place
    }

    /// The rule that governs `path`, and its own place in the tree if it has one.
    fn find(&self, path: &Path) -> (Option<Rule>, Option<&View>) {
        let (mut rule, mut place) = (self.rule, self);
        for name in path {
            match place.children.get(name) {
                Some(child) if rule != Some(Rule::Hidden) => (rule, place) = (child.rule.or(rule), child),
                _ => return (rule, None),
            }
        }
        (rule, Some(place))
    }
}

impl Layer for View {
    fn shows(&self, path: &Path, mode: u32) -> bool {
        let kind = FileType::from_raw_mode(mode);
        let (rule, place) = self.find(path);
        match (rule, kind) {
            (Some(Rule::Hidden), _) => false,
            (_, FileType::Directory) if place.is_some_and(|place| place.leads_on) => true,
            (None, _) => false,
            (Some(Rule::Everything), _) | (_, FileType::Symlink) => true,
            (_, FileType::RegularFile) => mode & 0o004 != 0,
            (_, FileType::Directory) => mode & 0o005 == 0o005,
            _ => false,
        }
    }

    fn fixed_listing(&self, folder: &Path) -> Option<Vec<OsString>> {
        match self.find(folder) {
            (None, Some(place)) => Some(place.children.keys().cloned().collect()),
            _ => None,
        }
    }

    fn permits(&self, operation: Operation<'_>) -> Result<(), Errno> {
        // Moving a folder would carry its hidden parts out from under their rule.
        let open = |path: &Path| match self.find(path) {
            (Some(Rule::Everything), place) => place.is_none_or(|place| place.children.is_empty()),
            _ => false,
        };
        let permitted = match operation {
            Operation::Modify(path) => self.find(path).0 == Some(Rule::Everything),
            Operation::Create(path) | Operation::Remove(path) => open(path),
            Operation::Rename(from, to) | Operation::Link(from, to) => open(from) && open(to),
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

    #[test]
    fn a_hidden_path_cannot_be_made_or_uncovered() {
        let mut view = View::default();
        view.show(Path::new(""));
        view.hide(Path::new("a/secret"));
        assert!(view.permits(Operation::Create(Path::new("a/other"))).is_ok());
        assert!(view.permits(Operation::Create(Path::new("a/secret"))).is_err());
        assert!(view.permits(Operation::Rename(Path::new("a"), Path::new("b"))).is_err());
    }
}
