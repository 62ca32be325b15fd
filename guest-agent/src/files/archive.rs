//! Packs a folder into a tar archive, and unpacks one.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use ignore::WalkBuilder;
use regex::RegexSet;
use tar::{Archive, Builder, Header};
use vmtool_protocol::setup::WORKSPACE;

use super::{CHUNK_SIZE, open_regular_file};

/// The most skipped paths that are reported.
const MAX_SKIPPED: usize = 1000;

/// The policy's `deny-paths`, for the paths below a folder. The host has checked the folder itself.
pub struct DeniedPaths {
    patterns: Option<RegexSet>,
    workdir: PathBuf,
}

impl DeniedPaths {
    pub fn new(patterns: &[String], workdir: &str) -> io::Result<Self> {
        let patterns = (!patterns.is_empty()).then(|| RegexSet::new(patterns)).transpose().map_err(io::Error::other)?;
        Ok(Self { patterns, workdir: workdir.into() })
    }

    /// Fails if a pattern matches `path`, in any of the forms in which the host checks one.
    fn check(&self, path: &Path) -> io::Result<()> {
        let Some(patterns) = &self.patterns else { return Ok(()) };
        let path: PathBuf = path.components().collect();
        let relative = path.strip_prefix(&self.workdir).or_else(|_| path.strip_prefix(WORKSPACE)).ok();
        let forms =
            relative.into_iter().flat_map(|relative| [relative.to_owned(), Path::new(WORKSPACE).join(relative)]);
        if forms.chain([path.clone()]).any(|form| patterns.is_match(&form.to_string_lossy())) {
            let message = format!("{} matches `deny-paths` under [policy] in vmtool's config", path.display());
            return Err(io::Error::new(io::ErrorKind::PermissionDenied, message));
        }
        Ok(())
    }

    /// Fails if a pattern matches anything below `path`.
    pub fn check_tree(&self, path: &Path) -> io::Result<()> {
        if self.patterns.is_none() || path.is_symlink() {
            return Ok(());
        }
        WalkBuilder::new(path).standard_filters(false).build().flatten().try_for_each(|entry| self.check(entry.path()))
    }
}

/// Writes the files, folders and symlinks below `folder` to `output`. Returns the relative paths of all that it has left
/// out, because they are of another type or may not be read.
pub fn pack(folder: &Path, denied: &DeniedPaths, output: impl Write) -> io::Result<Vec<String>> {
    let mut archive = Builder::new(BufWriter::with_capacity(CHUNK_SIZE, output));
    let mut skipped = Vec::new();
    let mut pending = vec![(PathBuf::new(), names_in(folder)?)];
    while let Some((parent, children)) = pending.pop() {
        for child in children {
            let name = parent.join(child);
            let path = folder.join(&name);
            let Ok((metadata, content)) = denied.check(&path).and_then(|()| open(&path)) else {
                skipped.extend((skipped.len() < MAX_SKIPPED).then(|| name.to_string_lossy().into_owned()));
                continue;
            };
            let mut header = Header::new_gnu();
            header.set_metadata(&metadata);
            match content {
                // A file that changes size meanwhile must not shift the rest of the archive.
                Content::File(file) => {
                    archive.append_data(&mut header, &name, file.chain(io::repeat(0)).take(metadata.len()))?
                }
                Content::Symlink(target) => archive.append_link(&mut header, &name, target)?,
                Content::Folder(children) => {
                    archive.append_data(&mut header, &name, io::empty())?;
                    pending.push((name, children));
                }
            }
        }
    }
    archive.into_inner()?.flush()?;
    Ok(skipped)
}

fn names_in(folder: &Path) -> io::Result<Vec<OsString>> {
    let mut names = fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>()?;
    names.sort();
    Ok(names)
}

enum Content {
    File(File),
    Symlink(PathBuf),
    Folder(Vec<OsString>),
}

fn open(path: &Path) -> io::Result<(fs::Metadata, Content)> {
    let metadata = path.symlink_metadata()?;
    let content = match metadata.file_type() {
        kind if kind.is_dir() => Content::Folder(names_in(path)?),
        kind if kind.is_symlink() => Content::Symlink(fs::read_link(path)?),
        kind if kind.is_file() => Content::File(open_regular_file(path, File::options().read(true))?),
        _ => return Err(io::ErrorKind::Unsupported.into()),
    };
    Ok((metadata, content))
}

/// Unpacks the archive in `input` into `folder`, over what is there. No entry can lead out of the folder.
pub fn unpack(folder: &Path, denied: &DeniedPaths, input: impl Read) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    let mut archive = Archive::new(BufReader::with_capacity(CHUNK_SIZE, input));
    let unpack_entry = |mut entry: tar::Entry<'_, _>| {
        let name = entry.path()?.into_owned();
        denied.check(&folder.join(&name))?;
        match entry.unpack_in(folder) {
            Ok(true) => Ok(()),
            Ok(false) => Err(io::Error::other(format!("the archive's entry {} leads out of it", name.display()))),
            Err(error) => Err(io::Error::new(error.kind(), format!("{}: {}", name.display(), root_cause(&error)))),
        }
    };
    // A folder gets its permissions last, since they may forbid writing to it.
    let mut folders = Vec::new();
    for entry in archive.entries()? {
        match entry? {
            entry if entry.header().entry_type().is_dir() => folders.push(entry),
            entry => unpack_entry(entry)?,
        }
    }
    folders.into_iter().rev().try_for_each(unpack_entry)?;
    io::copy(&mut archive.into_inner(), &mut io::sink()).map(drop)
}

fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error).to_string()
}
