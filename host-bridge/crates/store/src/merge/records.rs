//! What earlier merges have taken from a fork. A merge does not change the fork, so these records give each merged path
//! its new base.
//!
//! Merge number N has two files. `N.jsonl` holds a [`Heading`], and then a [`Line`] for each step as soon as it is done, so
//! that it is right however the merge ends. `N.contents` holds the texts that the lines refer to. No guest can write them.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, percent_encode};
use serde::{Deserialize, Serialize};
use vmtool_base::stored;
use vmtool_share_fs::overlay::Base;

use super::moves::rebase;
use super::version::{MAX_SMALL_FILE, Version};

/// Records outlive a release, so a change of their format needs a new version.
const VERSION: u32 = 1;
const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');

/// The first line of a record.
#[derive(Serialize, Deserialize)]
struct Heading {
    version: u32,
    /// The merge's call in the workspace's journal.
    call: String,
    /// The call before it. A merge that has found its changes in place has no steps, and is undone with that call.
    follows: Option<String>,
}

/// A path in the workspace, which is stored percent-encoded since it need not be UTF-8.
#[derive(Clone, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub struct StoredPath(pub PathBuf);

impl From<String> for StoredPath {
    fn from(text: String) -> Self {
        Self(OsString::from_vec(percent_decode_str(&text).collect()).into())
    }
}

impl From<StoredPath> for String {
    fn from(path: StoredPath) -> Self {
        percent_encode(path.0.as_os_str().as_bytes(), ESCAPED).to_string()
    }
}

/// The rename of the folder with the number `inode`.
#[derive(Clone, Serialize, Deserialize)]
pub struct Rename {
    pub from: StoredPath,
    pub to: StoredPath,
    pub inode: u64,
}

/// Where a text lies in a record's contents.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Span {
    offset: u64,
    length: u64,
}

/// One step of a merge.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
enum Line {
    /// The fork's `version` of the file that is at `path` at this point has been merged. `base` identifies the overlay's
    /// base of it.
    Merged {
        path: StoredPath,
        version: Option<Version>,
        content: Option<Span>,
        base: Option<String>,
        has_user_edit: bool,
    },
    /// These renames are about to be made, in order.
    Moving(Vec<Rename>),
    /// They are over, and have had the effect of these moves, all at once.
    Moved(Vec<Rename>),
    /// A git folder that the fork has made is about to be created, or has arrived whole.
    Repository { path: StoredPath, is_whole: bool },
}

/// The fork's version of a path, as it was last merged.
#[derive(Clone)]
pub struct MergedFile {
    pub version: Option<Version>,
    /// Whether the user had changed the file between the fork's creation and the fork's first change of it.
    pub has_user_edit: bool,
    /// The record's number, and the text's place in it.
    content: Option<(u64, Span)>,
}

/// Identifies the overlay's base of the file at `path`, wherever the folders above it move. The name tells hard links apart.
fn base_id(base: &Base, path: &Path) -> String {
    let name = path.file_name().filter(|_| !base.info.is_folder()).unwrap_or_default();
    let (seconds, nanoseconds) = base.info.ctime;
    format!("{} {seconds}.{nanoseconds:09} {}", base.info.inode, percent_encode(name.as_bytes(), ESCAPED))
}

/// The merges of one fork that have not been undone.
#[derive(Default)]
pub struct Records {
    folder: PathBuf,
    last_number: u64,
    /// The merged files, by their present paths in the workspace.
    files: BTreeMap<PathBuf, MergedFile>,
    /// The overlay's bases of all files that have been merged, by [`base_id`].
    bases: HashSet<String>,
    /// The git folders that a merge has created, but not finished.
    pub unfinished_repositories: BTreeSet<PathBuf>,
    /// The call of the last merge and its renames, if it was killed among them.
    pub interrupted: Option<(String, Vec<Rename>)>,
}

impl Records {
    /// Reads the records in `folder`, which may not exist, except for those of the `undone` calls.
    pub fn load(folder: &Path, undone: &HashSet<String>) -> io::Result<Self> {
        let mut records = Self { folder: folder.to_owned(), ..Self::default() };
        let entries = match fs::read_dir(folder) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(records),
            entries => entries?.collect::<io::Result<Vec<_>>>()?,
        };
        let number_of = |entry: &fs::DirEntry| entry.file_name().to_str()?.strip_suffix(".jsonl")?.parse().ok();
        let mut numbers: Vec<u64> = entries.iter().filter_map(number_of).collect();
        numbers.sort_unstable();
        for number in numbers {
            records.last_number = number;
            records.interrupted = None;
            records.read(number, undone)?;
        }
        Ok(records)
    }

    fn file(&self, number: u64, extension: &str) -> PathBuf {
        self.folder.join(format!("{number}.{extension}"))
    }

    fn read(&mut self, number: u64, undone: &HashSet<String>) -> io::Result<()> {
        let mut reader = BufReader::new(File::open(self.file(number, "jsonl"))?);
        // A line without its end was cut short by a full disk or a power failure.
        let mut next_line = || {
            let mut line = Vec::new();
            reader.read_until(b'\n', &mut line).map(|_| Some(line).filter(|line| line.ends_with(b"\n")))
        };
        let Some(first) = next_line()? else { return Ok(()) };
        let heading: serde_json::Value = serde_json::from_slice(&first)?;
        if heading["version"] != VERSION {
            let version = &heading["version"];
            return Err(io::Error::other(format!("one is version {version}, and this vmtool reads {VERSION}")));
        }
        let Heading { call, follows, .. } = serde_json::from_value(heading)?;
        if undone.contains(&call) || follows.is_some_and(|follows| undone.contains(&follows)) {
            return Ok(());
        }
        while let Some(line) = next_line()? {
            match serde_json::from_slice(&line)? {
                Line::Merged { path, version, content, base, has_user_edit } => {
                    self.bases.extend(base);
                    let content = content.map(|span| (number, span));
                    self.files.insert(path.0, MergedFile { version, has_user_edit, content });
                }
                Line::Repository { path, is_whole: true } => drop(self.unfinished_repositories.remove(&path.0)),
                Line::Repository { path, is_whole: false } => drop(self.unfinished_repositories.insert(path.0)),
                Line::Moving(renames) => self.interrupted = Some((call.clone(), renames)),
                Line::Moved(moves) => {
                    self.interrupted = None;
                    self.follow(moves);
                }
            }
        }
        Ok(())
    }

    /// Gives the files in moved folders their new paths.
    fn follow(&mut self, mut moves: Vec<Rename>) {
        moves.sort_by(|one, other| other.from.0.cmp(&one.from.0));
        let mut carried: Vec<_> = moves.iter().map(|moved| (moved, self.take_below(&moved.from.0))).collect();
        carried.sort_by_key(|(moved, _)| &moved.to.0);
        for (Rename { from, to, .. }, files) in carried {
            self.take_below(&to.0);
            self.files.extend(files.into_iter().map(|(path, file)| (rebase(&path, &from.0, &to.0), file)));
        }
    }

    /// Removes and returns the files at and below `folder`.
    fn take_below(&mut self, folder: &Path) -> Vec<(PathBuf, MergedFile)> {
        let below = self.files.range(folder.to_owned()..).take_while(|(path, _)| path.starts_with(folder));
        let paths: Vec<_> = below.map(|(path, _)| path.clone()).collect();
        paths.iter().filter_map(|path| self.files.remove_entry(path)).collect()
    }

    pub fn get(&self, host_path: &Path) -> Option<&MergedFile> {
        self.files.get(host_path)
    }

    /// Returns the paths at which the fork had a file when they were last merged.
    pub fn present_paths(&self) -> impl Iterator<Item = &Path> {
        self.files.iter().filter(|(_, file)| file.version.is_some()).map(|(path, _)| &**path)
    }

    /// Whether a merge has dealt with the file that was the overlay's `base` for `path`.
    pub fn has_merged(&self, base: &Base, path: &Path) -> bool {
        self.bases.contains(&base_id(base, path))
    }

    /// Returns the text of a merged file, if it was kept.
    pub fn content(&self, file: &MergedFile) -> io::Result<Option<Vec<u8>>> {
        let Some((number, span)) = file.content else { return Ok(None) };
        let mut content = vec![0; span.length.min(MAX_SMALL_FILE).try_into().unwrap_or_default()];
        match File::open(self.file(number, "contents"))?.read_exact_at(&mut content, span.offset) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(None),
            read => read.map(|()| Some(content)),
        }
    }

    /// Starts the record of the merge `call`, which comes after the call `follows`.
    pub fn start(&self, call: &str, follows: Option<String>) -> io::Result<RecordWriter> {
        stored::make_private_folder(&self.folder)?;
        let number = self.last_number + 1;
        let contents = File::create(self.file(number, "contents"))?;
        let mut writer = RecordWriter { lines: File::create_new(self.file(number, "jsonl"))?, contents, length: 0 };
        writer.append(&Heading { version: VERSION, call: call.to_owned(), follows })?;
        Ok(writer)
    }
}

/// Writes the record of one merge.
pub struct RecordWriter {
    lines: File,
    contents: File,
    /// The length of `contents`.
    length: u64,
}

impl RecordWriter {
    fn append(&mut self, line: &impl Serialize) -> io::Result<()> {
        self.lines.write_all((serde_json::to_string(line)? + "\n").as_bytes())
    }

    /// Records that the fork's `version` of the file that is now at `path` has been merged.
    pub fn merged(
        &mut self,
        path: &Path,
        version: Option<Version>,
        text: Option<&[u8]>,
        base: Option<&Base>,
        has_user_edit: bool,
    ) -> io::Result<()> {
        let content = text.map(|text| Span { offset: self.length, length: text.len() as u64 });
        self.contents.write_all(text.unwrap_or_default())?;
        self.length += content.map_or(0, |span| span.length);
        let base = base.map(|base| base_id(base, path));
        self.append(&Line::Merged { path: StoredPath(path.to_owned()), version, content, base, has_user_edit })
    }

    /// Records that the git folder at `path` is about to be created, or that it is whole.
    pub fn repository(&mut self, path: &Path, is_whole: bool) -> io::Result<()> {
        self.append(&Line::Repository { path: StoredPath(path.to_owned()), is_whole })
    }

    /// Records the renames that come next, so that they can be taken back if the merge is killed among them.
    pub fn moving(&mut self, renames: Vec<Rename>) -> io::Result<()> {
        self.append(&Line::Moving(renames))
    }

    /// Records that the renames are over. `moves` is empty if they have been taken back.
    pub fn moved(&mut self, moves: Vec<Rename>) -> io::Result<()> {
        self.append(&Line::Moved(moves))
    }
}
