//! An OCI layout, as a folder or packed, or what `docker save` writes. The guest may be able to change these files.

use std::collections::{BTreeSet, HashMap};
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Component, Path, PathBuf};
use std::rc::Rc;

use rustix::fs::{Mode, OFlags, ResolveFlags};
use serde::Deserialize;
use vmtool_settings::BaseSettings;
use vmtool_settings::image_name::ImageName;

use super::documents::{self, Descriptor, Document};
use super::{Blob, Contents};
use crate::image::digest::Digest;
use crate::image::limits::{Capped, LIMITS};
use crate::image::{malformed, tarball};

const OCI_INDEX: &str = "index.json";
const DOCKER_INDEX: &str = "manifest.json";
const TAG: &str = "org.opencontainers.image.ref.name";
const MAX_MEMBERS: usize = 100_000;

pub struct Local {
    /// Canonical.
    path: PathBuf,
    tag: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Saved {
    config: String,
    repo_tags: Option<Vec<String>>,
    layers: Option<Vec<String>>,
}

impl Local {
    /// A tag can hold colons, and so can a path: the longest path that exists counts.
    pub fn find(given: &Path, settings: &BaseSettings) -> io::Result<Self> {
        let text = given.to_string_lossy();
        let tagged = text.rmatch_indices(':').map(|(at, _)| (&text[..at], Some(&text[at + 1..])));
        let (path, tag) = [(&*text, None)]
            .into_iter()
            .chain(tagged)
            .find(|(path, _)| Path::new(path).exists())
            .ok_or_else(|| malformed("there is no such file or folder; check the path"))?;
        if settings.leads_through_guest_link(path.as_ref()) {
            return Err(malformed("it leads through a symlink that the VM can change; name its real path"));
        }
        Ok(Self { path: Path::new(path).canonicalize()?, tag: tag.map(str::to_owned) })
    }

    pub fn name(&self) -> String {
        format!("{}{}", self.path.display(), self.tag.as_ref().map(|tag| format!(":{tag}")).unwrap_or_default())
    }

    pub fn stamp(&self) -> io::Result<String> {
        let index = [DOCKER_INDEX, OCI_INDEX].map(|name| self.path.join(name)).into_iter().find(|path| path.exists());
        let stat = index.as_ref().unwrap_or(&self.path).metadata()?;
        Ok(format!("{} {} {}.{}", stat.ino(), stat.len(), stat.ctime(), stat.ctime_nsec()))
    }

    pub fn read(&self, settings: &BaseSettings) -> io::Result<Contents> {
        let files = Rc::new(Files::open(&self.path, &settings.user().cache())?);
        let read = |name: &str| documents::read_whole(files.member(name)?);
        let blob = |name: String, digest, size| {
            let files = files.clone();
            Blob { size, digest, open: Box::new(move || Ok(Box::new(files.member(&name)?))) }
        };
        // Docker writes both, and its index can list platforms that it has not saved.
        if files.member(DOCKER_INDEX).is_ok() {
            let saved: Vec<Saved> = documents::parse(&read(DOCKER_INDEX)?, DOCKER_INDEX)?;
            let Saved { config, layers, .. } =
                self.pick(saved, |one| one.repo_tags.clone().unwrap_or_default())?.swap_remove(0);
            let measured = |name: String, digest| files.member(&name).map(|member| blob(name, digest, member.length));
            let digest =
                Path::new(&config).file_stem().and_then(|hex| format!("sha256:{}", hex.display()).try_into().ok());
            let layers = layers.into_iter().flatten().map(|name| measured(name, None)).collect::<Result<_, _>>()?;
            return documents::assemble(&measured(config, digest)?, layers);
        }
        if files.member(OCI_INDEX).is_err() {
            return Err(malformed(
                "it has no index.json or manifest.json; name an OCI layout, or what 'docker save' wrote",
            ));
        }
        let mut index: Document = documents::parse(&read(OCI_INDEX)?, OCI_INDEX)?;
        let tags_of = |one: &Descriptor| one.annotations.iter().filter_map(|all| all.get(TAG).cloned()).collect();
        index.manifests = Some(self.pick(index.manifests.unwrap_or_default(), tags_of)?);
        let place = |digest: &Digest| format!("blobs/{}", digest.to_string().replace(':', "/"));
        documents::follow(
            index,
            |one| read(&place(&one.digest)),
            |one| blob(place(&one.digest), Some(one.digest.clone()), one.size),
        )
    }

    /// Those that have our tag, of which there is at least one. Without a tag, all must have the same.
    fn pick<T>(&self, mut images: Vec<T>, tags_of: impl Fn(&T) -> Vec<String>) -> io::Result<Vec<T>> {
        let all: BTreeSet<_> = images.iter().map(&tags_of).collect();
        let is_wanted = |tag: &String| {
            let wanted = self.tag.as_deref().unwrap_or("latest");
            tag == wanted || tag.parse::<ImageName>().is_ok_and(|name| wanted.parse() == Ok(name))
        };
        if self.tag.is_some() || all.len() > 1 {
            images.retain(|image| tags_of(image).iter().any(is_wanted));
        }
        match all.into_iter().flatten().collect::<Vec<_>>() {
            _ if !images.is_empty() => Ok(images),
            tags if tags.is_empty() => Err(malformed("it holds no such image")),
            tags => Err(malformed(format!("name one of its images as PATH:TAG; its tags are {}", tags.join(", ")))),
        }
    }
}

enum Files {
    Folder(File),
    /// With each member's offset and length.
    Archive(Rc<File>, HashMap<PathBuf, (u64, u64)>),
}

/// A part of a file.
struct Member {
    file: Rc<File>,
    offset: u64,
    length: u64,
}

impl Read for Member {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = usize::try_from(self.length).map_or(buffer.len(), |length| length.min(buffer.len()));
        let count = self.file.read_at(&mut buffer[..wanted], self.offset)?;
        (self.offset, self.length) = (self.offset + count as u64, self.length - count as u64);
        Ok(count)
    }
}

impl Files {
    /// A compressed archive is first expanded into a nameless file in `spare`.
    fn open(path: &Path, spare: &Path) -> io::Result<Self> {
        let mut file = File::from(rustix::fs::open(path, OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())?);
        if file.metadata()?.is_dir() {
            return Ok(Self::Folder(file));
        }
        let mut start = [0; 4];
        file.read_at(&mut start, 0)?;
        if tarball::is_compressed(&start) {
            let mut plain = tempfile::tempfile_in(spare)?;
            io::copy(&mut Capped::new(tarball::decompressed(file)?, LIMITS.bytes), &mut plain)?;
            plain.rewind()?;
            file = plain;
        }
        let (mut members, mut links) = (HashMap::new(), Vec::new());
        while let Some(entry) = tarball::next_entry(&mut file)? {
            let path = plain_path(Path::new(OsStr::from_bytes(&entry.path)));
            if entry.header.entry_type().is_symlink() {
                // How Docker stores a layer that occurs twice.
                links.push((plain_path(&path.with_file_name(OsStr::from_bytes(&entry.link))), path));
            } else {
                members.insert(path, (file.stream_position()?, entry.size));
            }
            if members.len() + links.len() > MAX_MEMBERS || entry.path.len() + entry.link.len() > 4096 {
                return Err(malformed("it is an archive of files, not of an image; make one with 'docker save'"));
            }
            let length = i64::try_from(entry.size.saturating_add(entry.padding())).map_err(io::Error::other)?;
            file.seek(SeekFrom::Current(length))?;
        }
        for (target, link) in links {
            members.extend(members.get(&target).copied().map(|place| (link, place)));
        }
        Ok(Self::Archive(file.into(), members))
    }

    fn member(&self, name: &str) -> io::Result<Member> {
        let missing = || malformed(format!("it lacks the file {name}; save it again"));
        match self {
            Self::Archive(file, members) => {
                let (offset, length) = *members.get(&plain_path(name.as_ref())).ok_or_else(missing)?;
                Ok(Member { file: file.clone(), offset, length })
            }
            Self::Folder(folder) => {
                let flags = OFlags::NONBLOCK | OFlags::CLOEXEC;
                let file = File::from(
                    rustix::fs::openat2(folder, name, flags, Mode::empty(), ResolveFlags::BENEATH)
                        .map_err(|_| missing())?,
                );
                let length = Some(file.metadata()?).filter(|stat| stat.is_file()).ok_or_else(missing)?.len();
                Ok(Member { file: file.into(), offset: 0, length })
            }
        }
    }
}

/// Without `.` and `..`.
fn plain_path(path: &Path) -> PathBuf {
    let mut plain = PathBuf::new();
    for part in path.components() {
        match part {
            Component::Normal(name) => plain.push(name),
            Component::ParentDir => drop(plain.pop()),
            _ => {}
        }
    }
    plain
}
