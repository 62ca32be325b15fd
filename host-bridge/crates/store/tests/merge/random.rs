//! Makes the same random changes in a fork and directly in a copy of the workspace, merges, and compares the two.
//!
//! The seeds are fixed. `VMTOOL_MERGE_SEEDS=FIRST..END` runs others.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use vmtool_share_fs::LocalShare;

use crate::project::{Project, outcomes, sh, tree};

const SETUP: &str =
    "mkdir -p a/a a/b b/a c; for f in a/a/a a/a/b a/b/c a/c b/a/b b/b d; do echo $f >$f; done; ln -s d b/c";
const NAMES: [&str; 4] = ["a", "b", "c", "d"];

#[derive(Debug)]
enum Change {
    Create(PathBuf, String),
    Write(PathBuf, String),
    Append(PathBuf, String),
    Truncate(PathBuf, u64),
    Chmod(PathBuf, u32),
    Symlink(PathBuf, PathBuf),
    Link(PathBuf, PathBuf),
    MakeFolder(PathBuf),
    Remove(PathBuf),
    Rename(PathBuf, PathBuf),
}

impl Change {
    fn make_directly(&self, root: &Path) -> io::Result<()> {
        let at = |path| root.join(path);
        match self {
            Self::Create(path, text) => File::create_new(at(path))?.write_all(text.as_bytes()),
            Self::Write(path, text) => fs::write(at(path), text),
            Self::Append(path, text) => File::options().append(true).open(at(path))?.write_all(text.as_bytes()),
            Self::Truncate(path, length) => File::options().write(true).open(at(path))?.set_len(*length),
            Self::Chmod(path, mode) => fs::set_permissions(at(path), Permissions::from_mode(*mode)),
            Self::Symlink(path, target) => std::os::unix::fs::symlink(target, at(path)),
            Self::Link(original, path) => fs::hard_link(at(original), at(path)),
            Self::MakeFolder(path) => fs::create_dir(at(path)),
            Self::Remove(path) => fs::remove_file(at(path)).or_else(|_| fs::remove_dir(at(path))),
            Self::Rename(from, to) => fs::rename(at(from), at(to)),
        }
    }

    fn make_in(&self, share: &mut LocalShare) -> io::Result<()> {
        match self {
            Self::Create(path, text) => share.make_file(path, 0o666, text.as_bytes()),
            Self::Write(path, text) => share.set_length(path, 0).and_then(|()| share.append(path, text.as_bytes())),
            Self::Append(path, text) => share.append(path, text.as_bytes()),
            Self::Truncate(path, length) => share.set_length(path, *length),
            Self::Chmod(path, mode) => share.set_permissions(path, *mode),
            Self::Symlink(path, target) => share.make_link(path, target),
            Self::Link(original, path) => share.make_hard_link(original, path),
            Self::MakeFolder(path) => share.make_folders(path),
            Self::Remove(path) => share.remove(path),
            Self::Rename(from, to) => share.rename(from, to),
        }
    }
}

/// One run of a test.
struct Trial {
    project: Project,
    copy: PathBuf,
    seed: u64,
    state: u64,
    /// All that has been done, for the message of a failure.
    history: Vec<String>,
}

impl Trial {
    fn new(seed: u64) -> Self {
        let project = Project::new(SETUP);
        sh(project.root.path(), "cp -a project copy");
        Self { copy: project.root.path().join("copy"), project, seed, state: seed, history: Vec::new() }
    }

    /// Returns a number below `end`, by SplitMix64.
    fn below(&mut self, end: usize) -> usize {
        self.state = self.state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.state ^ (self.state >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        usize::try_from((mixed ^ (mixed >> 31)) % end as u64).unwrap()
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> Option<T> {
        choices.get(self.below(choices.len().max(1))).cloned()
    }

    /// Chooses a change, or several for the removal of a whole folder. They need not be possible.
    fn choose(&mut self) -> Option<Vec<Change>> {
        let all: Vec<_> = tree(&self.copy).into_keys().collect();
        let those = |is_wanted: fn(&fs::Metadata) -> bool| -> Vec<_> {
            all.iter().filter(|path| is_wanted(&self.copy.join(path).symlink_metadata().unwrap())).cloned().collect()
        };
        let (files, folders) = (those(fs::Metadata::is_file), those(fs::Metadata::is_dir));
        let parent = self.pick(&[&folders[..], &[PathBuf::new(), PathBuf::new()]].concat())?;
        let place = parent.join(self.pick(&NAMES)?);
        let text = format!("text {}\n", self.history.len());
        Some(vec![match self.below(16) {
            0 | 1 => Change::Create(place, text),
            2 => Change::Write(self.pick(&files)?, text),
            3 => Change::Append(self.pick(&files)?, text),
            4 => Change::Truncate(self.pick(&files)?, self.below(12) as u64),
            5 => Change::Chmod(self.pick(&files)?, self.pick(&[0o644, 0o755, 0o600, 0o444])?),
            6 => Change::Chmod(self.pick(&folders)?, self.pick(&[0o755, 0o700, 0o775, 0o555])?),
            7 => Change::Symlink(place, self.pick(&all)?),
            8 => Change::Link(self.pick(&files)?, place),
            9 | 10 => Change::MakeFolder(place),
            11 => Change::Remove(self.pick(&all)?),
            12 => {
                let top = self.pick(&all)?;
                return Some(all.into_iter().rev().filter(|path| path.starts_with(&top)).map(Change::Remove).collect());
            }
            13 => Change::Rename(self.pick(&all)?, place),
            _ => Change::Rename(self.pick(&folders)?, place),
        }])
    }

    fn change(&mut self, most: usize) {
        let mut made = Vec::new();
        for _ in 0..=self.below(most) {
            for change in self.choose().unwrap_or_default() {
                if change.make_directly(&self.copy).is_ok() {
                    self.history.push(format!("{change:?}"));
                    made.push(change);
                }
            }
        }
        self.project.in_fork(|guest| {
            for change in made {
                change.make_in(&mut guest.0).unwrap_or_else(|error| panic!("{change:?}: {error}, {}", self.context()));
            }
        });
    }

    fn context(&self) -> String {
        format!("with seed {}:\n{}", self.seed, self.history.join("\n"))
    }

    /// Merges `paths`, and returns the call if anything has changed.
    fn merge(&mut self, paths: &[&str]) -> Option<String> {
        let report = self.project.merge(paths);
        self.history.push(format!("merge {paths:?}: {:?}", outcomes(&report.review)));
        assert_eq!(report.review.exceptions(9), [""; 0], "{}", self.context());
        report.call
    }

    fn paths_in_fork(&self) -> Vec<PathBuf> {
        fn walk(share: &mut LocalShare, folder: &Path, paths: &mut Vec<PathBuf>) {
            for path in share.names_in(folder).unwrap().into_iter().map(|name| folder.join(name)) {
                if share.info(&path).unwrap().is_some_and(|info| info.is_folder()) {
                    walk(share, &path, paths);
                }
                paths.push(path);
            }
        }
        let mut paths = Vec::new();
        self.project.in_fork(|guest| walk(&mut guest.0, Path::new(""), &mut paths));
        paths.sort();
        paths
    }

    fn merge_and_compare(&mut self) -> Option<String> {
        let call = self.merge(&[]);
        assert_eq!(tree(&self.project.workspace), tree(&self.copy), "{}", self.context());
        assert_eq!(self.paths_in_fork(), tree(&self.copy).into_keys().collect::<Vec<_>>(), "{}", self.context());
        assert_eq!(outcomes(&self.project.review()), [""; 0], "{}", self.context());
        call
    }
}

fn for_each_seed(count: u64, test: impl Fn(&mut Trial)) {
    let given = std::env::var("VMTOOL_MERGE_SEEDS").ok();
    let range = given.as_ref().map(|range| range.split_once("..").unwrap());
    for seed in range.map_or(0..count, |(first, end)| first.parse().unwrap()..end.parse().unwrap()) {
        test(&mut Trial::new(seed));
    }
}

/// Returns the groups of files that are hard links of each other, and that a [`Change`] has given their text.
fn links_among_new_files(root: &Path) -> Vec<Vec<PathBuf>> {
    let mut by_inode = BTreeMap::<_, Vec<_>>::new();
    for (path, _) in tree(root).into_iter().filter(|(_, state)| state.contains("text ") && state.ends_with("\\n")) {
        by_inode.entry(root.join(&path).metadata().unwrap().ino()).or_default().push(path);
    }
    let mut groups: Vec<_> = by_inode.into_values().collect();
    groups.sort();
    groups
}

#[test]
fn a_merge_gives_what_making_the_changes_directly_does() {
    for_each_seed(26, |trial| {
        let before = tree(&trial.project.workspace);
        trial.change(40);
        assert_eq!(tree(&trial.project.workspace), before, "{}", trial.context());
        trial.merge_and_compare();
        let links = links_among_new_files(&trial.project.workspace);
        assert_eq!(links, links_among_new_files(&trial.copy), "{}", trial.context());
    });
}

#[test]
fn each_of_several_merges_brings_what_is_new() {
    for_each_seed(17, |trial| {
        for _ in 0..4 {
            trial.change(12);
            trial.merge_and_compare();
        }
    });
}

#[test]
fn an_undone_merge_can_be_made_again() {
    for_each_seed(10, |trial| {
        for _ in 0..2 {
            let before = tree(&trial.project.workspace);
            trial.change(16);
            if let Some(call) = trial.merge_and_compare() {
                trial.history.push("undo".to_owned());
                trial.project.undo(&call);
                assert_eq!(tree(&trial.project.workspace), before, "{}", trial.context());
            }
            trial.change(3);
            trial.merge_and_compare();
        }
    });
}

#[test]
fn merging_path_by_path_gives_the_same_as_merging_all() {
    for_each_seed(10, |trial| {
        trial.change(30);
        for _ in 0..3 {
            let files = trial.project.review().files;
            if let Some(file) = trial.pick(&files) {
                trial.merge(&[&file.path]);
            }
        }
        trial.merge_and_compare();
    });
}
