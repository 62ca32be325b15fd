//! A layer that decides by a file's name and content whether it is public. It narrows what a [`View`](super::View) of `/`
//! shows of package caches and of `/etc`.
//!
//! Files are judged when the guest first asks for them, so a start does not have to read any.

use std::cell::{OnceCell, RefCell};
use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use globset::{GlobBuilder, GlobSet, GlobSetBuilder};
use md5::{Digest, Md5};
use regex::bytes::Regex;
use rustix::fs::FileType;
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::{Layer, Operation};

/// The largest file whose checksum is compared. A larger one is not shown.
const MAX_CHECKED_BYTES: u64 = 16 << 20;
/// How much of a screened file's start, and of its end, is searched. Caches keep a request's headers at one of them.
const SCREENED_BYTES: u64 = 256 << 10;
const MAX_VERDICTS: usize = 50_000;

/// Matches a credential in a URL, or in a request header that a cache has stored because the response varies with it.
static CREDENTIAL: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r#"(?ix-u)
          :// [\w.%~+-]* : [\w.%~+!*=-]+ @
        | https?:// [\w%-]{16,} @
        | [?&] (?: (?:access|private|auth)_?)? (?: token | api_?key | password ) = [\w%-]{6}
        | authorization (?s:.){0,64} (?: basic | bearer | token ) \  [\w.+/=-]{8}"#;
    Regex::new(pattern).expect("the pattern is a tested constant")
});

/// The rules of a [`ContentFilter`]. Every path is canonical and absolute.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ContentRules {
    /// The folders of which only some parts are shown.
    pub folders: Vec<FolderRule>,
    /// The files that are shown only while they are as their package installed them.
    pub originals: BTreeMap<PathBuf, Original>,
}

/// The parts of a folder that are shown. The patterns are globs, relative to the folder.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct FolderRule {
    /// The folder.
    pub folder: PathBuf,
    /// The files and subfolders that are shown, at most two levels down.
    pub parts: Vec<String>,
    /// The files in those parts that can record a request, and are hidden if that had a credential.
    pub screened: Vec<String>,
}

/// What a package installed at a path.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Original {
    /// A regular file with this MD5 checksum, in hexadecimal.
    File(String),
    /// A symlink.
    Symlink,
}

/// The layer that enforces [`ContentRules`] on a share of `/`.
pub struct ContentFilter {
    folders: Vec<FilteredFolder>,
    originals: BTreeMap<PathBuf, Original>,
    /// Whether each file that was judged is shown, with the version of it that the verdict is about.
    verdicts: RefCell<HashMap<PathBuf, (Version, bool)>>,
}

/// A file's inode number, size and change time.
type Version = (u64, u64, i64, i64);

struct FilteredFolder {
    rule: FolderRule,
    shown: OnceCell<GlobSet>,
    screened: OnceCell<GlobSet>,
}

impl FilteredFolder {
    /// Whether `relative` is a part, is inside one, or is a folder on the way to one.
    fn is_in_parts(&self, relative: &Path) -> bool {
        let globs_of = |part: &String| {
            let on_the_way = part.split_once('/').map(|(parent, _)| parent.to_owned());
            on_the_way.into_iter().chain([part.clone(), format!("{part}/**")]).collect::<Vec<_>>()
        };
        self.shown.get_or_init(|| compile(self.rule.parts.iter().flat_map(globs_of))).is_match(relative)
    }

    fn is_screened(&self, relative: &Path) -> bool {
        self.screened.get_or_init(|| compile(self.rule.screened.iter().cloned())).is_match(relative)
    }
}

fn compile(globs: impl Iterator<Item = String>) -> GlobSet {
    let mut set = GlobSetBuilder::new();
    for glob in globs {
        set.add(GlobBuilder::new(&glob).literal_separator(true).build().expect("the bridge sends valid globs"));
    }
    set.build().expect("the bridge sends few globs")
}

impl ContentFilter {
    /// Creates the layer.
    pub fn new(ContentRules { folders, originals }: ContentRules) -> Self {
        let filtered = |rule| FilteredFolder { rule, shown: OnceCell::new(), screened: OnceCell::new() };
        Self { folders: folders.into_iter().map(filtered).collect(), originals, verdicts: RefCell::default() }
    }

    /// Applies `is_public` to the regular file at `path`, unless this version of it has been judged already. A file that
    /// cannot be read is not public.
    fn judge(&self, path: &Path, is_public: impl FnOnce(&File, u64) -> io::Result<bool>) -> bool {
        let version_of = |stat: &Metadata| (stat.ino(), stat.len(), stat.ctime(), stat.ctime_nsec());
        let Ok(stat) = fs::symlink_metadata(path) else { return false };
        if let Some((version, verdict)) = self.verdicts.borrow().get(path)
            && *version == version_of(&stat)
        {
            return *verdict;
        }
        let opened = File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path);
        let verdict = stat.is_file() && opened.and_then(|file| is_public(&file, stat.len())).unwrap_or(false);
        let mut verdicts = self.verdicts.borrow_mut();
        if verdicts.len() >= MAX_VERDICTS {
            verdicts.clear();
        }
        verdicts.insert(path.to_owned(), (version_of(&stat), verdict));
        verdict
    }
}

impl Layer for ContentFilter {
    fn hides_files(&self) -> bool {
        true
    }

    fn shows(&self, path: &Path, mode: u32) -> bool {
        let path = Path::new("/").join(path);
        let kind = FileType::from_raw_mode(mode);
        match self.originals.get(&path) {
            Some(Original::Symlink) => return kind == FileType::Symlink,
            Some(Original::File(md5)) => return self.judge(&path, |file, _| has_md5(file, md5)),
            None => {}
        }
        self.folders.iter().all(|folder| match path.strip_prefix(&folder.rule.folder) {
            Ok(relative) if !relative.as_os_str().is_empty() => {
                // A part that is a symlink leads out of what is shown, and would keep the guest from making its own.
                let is_linked_part = kind == FileType::Symlink && relative.components().count() == 1;
                let needs_screening = || kind == FileType::RegularFile && folder.is_screened(relative);
                folder.is_in_parts(relative)
                    && !is_linked_part
                    && (!needs_screening() || self.judge(&path, has_no_credential))
            }
            _ => true,
        })
    }

    fn permits(&self, _operation: Operation<'_>) -> Result<(), Errno> {
        Ok(())
    }
}

fn has_md5(file: &File, expected: &str) -> io::Result<bool> {
    let mut content = Vec::new();
    file.take(MAX_CHECKED_BYTES).read_to_end(&mut content)?;
    let actual = u128::from_be_bytes(Md5::digest(&content).into());
    Ok((content.len() as u64) < MAX_CHECKED_BYTES && u128::from_str_radix(expected, 16) == Ok(actual))
}

fn has_no_credential(file: &File, size: u64) -> io::Result<bool> {
    let length = size.min(SCREENED_BYTES);
    let mut sample = vec![0; usize::try_from(length).map_err(io::Error::other)?];
    for offset in [0].into_iter().chain((size > length).then(|| size - length)) {
        file.read_exact_at(&mut sample, offset)?;
        if CREDENTIAL.is_match(&sample) {
            return Ok(false);
        }
    }
    Ok(true)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The MD5 checksum of `abc`, from RFC 1321.
    const ABC: &str = "900150983cd24fb0d6963f7d28e17f72";

    fn shows(filter: &ContentFilter, path: &Path) -> bool {
        filter.shows(path.strip_prefix("/").unwrap(), path.symlink_metadata().unwrap().mode())
    }

    #[test]
    fn a_packages_file_is_shown_only_while_it_is_unchanged() {
        let folder = tempfile::tempdir().unwrap();
        let (file, link) = (folder.path().join("file"), folder.path().join("link"));
        let originals = [(file.clone(), Original::File(ABC.into())), (link.clone(), Original::Symlink)].into();
        let filter = ContentFilter::new(ContentRules { folders: Vec::new(), originals });
        fs::write(&file, "abc").unwrap();
        std::os::unix::fs::symlink("file", &link).unwrap();
        assert!(shows(&filter, &file) && shows(&filter, &link));

        fs::write(&file, "abc\npassword made-up").unwrap();
        fs::remove_file(&link).unwrap();
        fs::write(&link, "abc").unwrap();
        assert!(!shows(&filter, &file) && !shows(&filter, &link));
    }

    #[test]
    fn only_the_parts_of_a_folder_are_shown_and_only_records_without_a_credential() {
        let folder = tempfile::tempdir().unwrap();
        let parts = vec!["index-v*".into(), "mod/download".into()];
        let rule = FolderRule { folder: folder.path().into(), parts, screened: vec!["index-v*/**".into()] };
        let filter = ContentFilter::new(ContentRules { folders: vec![rule], originals: BTreeMap::new() });
        let at_the_end = format!("{}vary\x01Authorization\x16Basic bWFkZTp1cA==", "x".repeat(1 << 20));
        for (name, content, is_shown) in [
            ("index-v5/a/plain", "https://registry.test:8443/@scope/a ssh://git@git.test/a", true),
            ("index-v5/a/header", r#"{"reqHeaders":{"authorization":"Bearer made-up-token"}}"#, false),
            ("index-v5/a/binary", &at_the_end, false),
            ("index-v5/a/password", "https://ada:made-up@registry.test/", false),
            ("index-v5/a/user", "https://madeUpToken0123456789@git.test/a", false),
            ("index-v5/a/query", "https://registry.test/a?access_token=made-up", false),
            ("mod/download/a", "https://ada:made-up@registry.test/", true),
            ("mod/vcs/a", "", false),
            ("settings", "", false),
        ] {
            let path = folder.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(&path, content).unwrap();
            assert_eq!(shows(&filter, &path), is_shown, "{name}");
        }
        assert!(shows(&filter, &folder.path().join("mod")) && shows(&filter, folder.path()));
    }
}
