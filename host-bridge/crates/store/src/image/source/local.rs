//! A local image: an OCI layout, as a folder or an archive, or the output of `docker save`.
//!
//! The guest may be able to change these files, so they are not trusted.

use std::collections::BTreeSet;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use serde::Deserialize;
use vmtool_settings::BaseSettings;
use vmtool_settings::image_name::ImageName;

use super::documents::{self, Descriptor, IndexOrManifest};
use super::local_files::LocalFiles;
use super::{Blob, ImageContents};
use crate::image::digest::Digest;
use crate::image::malformed;

const OCI_INDEX: &str = "index.json";
const DOCKER_MANIFEST: &str = "manifest.json";
/// The annotation that holds an image's tag in an OCI index.
const TAG_ANNOTATION: &str = "org.opencontainers.image.ref.name";

/// A layout or an archive, and the tag that selects one of its images.
pub struct LocalImage {
    /// The canonical path of the layout or the archive.
    path: PathBuf,
    tag: Option<String>,
}

/// One image in the `manifest.json` of `docker save`. Its config and its layers are given as paths.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct DockerManifestEntry {
    config: String,
    repo_tags: Option<Vec<String>>,
    layers: Option<Vec<String>>,
}

impl LocalImage {
    /// Splits `PATH[:TAG]`. Both parts may hold colons, so the longest path that exists is taken.
    pub fn find(given: &Path, settings: &BaseSettings) -> io::Result<Self> {
        let text = given.to_string_lossy();
        let with_tag = text.rmatch_indices(':').map(|(colon, _)| (&text[..colon], Some(&text[colon + 1..])));
        let (path, tag) = [(&*text, None)]
            .into_iter()
            .chain(with_tag)
            .find(|(path, _)| Path::new(path).exists())
            .ok_or_else(|| malformed("there is no such file or folder; check the path"))?;
        if settings.leads_through_guest_link(path.as_ref()) {
            return Err(malformed("it leads through a symlink that the VM can change; name its real path"));
        }
        Ok(Self { path: Path::new(path).canonicalize()?, tag: tag.map(str::to_owned) })
    }

    pub fn canonical_name(&self) -> String {
        match &self.tag {
            Some(tag) => format!("{}:{tag}", self.path.display()),
            None => self.path.display().to_string(),
        }
    }

    /// Returns the inode number, size and change time of the archive, or of the folder's index.
    pub fn stamp(&self) -> io::Result<String> {
        let index =
            [DOCKER_MANIFEST, OCI_INDEX].map(|name| self.path.join(name)).into_iter().find(|path| path.exists());
        let stat = index.as_ref().unwrap_or(&self.path).metadata()?;
        Ok(format!("{} {} {}.{}", stat.ino(), stat.len(), stat.ctime(), stat.ctime_nsec()))
    }

    /// Reads the manifest and the config of the selected image.
    pub fn read(&self, settings: &BaseSettings) -> io::Result<ImageContents> {
        let files = Rc::new(LocalFiles::open(&self.path, &settings.user().cache())?);
        // Docker writes both files. Its own is preferred, because its OCI index can list platforms that it has not
        // saved.
        if files.member(DOCKER_MANIFEST).is_ok() {
            self.read_docker_save(&files)
        } else if files.member(OCI_INDEX).is_ok() {
            self.read_oci_layout(&files)
        } else {
            Err(malformed(
                "it has no index.json or manifest.json; name an OCI layout, or an archive from 'docker save'",
            ))
        }
    }

    fn read_docker_save(&self, files: &Rc<LocalFiles>) -> io::Result<ImageContents> {
        let images: Vec<DockerManifestEntry> =
            documents::parse(&read_document(files, DOCKER_MANIFEST)?, DOCKER_MANIFEST)?;
        let DockerManifestEntry { config, layers, .. } =
            self.select_by_tag(images, |image| image.repo_tags.clone().unwrap_or_default())?.swap_remove(0);
        let member_blob =
            |name: String, digest| files.member(&name).map(|member| blob(files, name, digest, member.remaining()));
        // The config's file is named after its digest.
        let config_digest =
            Path::new(&config).file_stem().and_then(|hex| format!("sha256:{}", hex.display()).try_into().ok());
        let layers = layers.into_iter().flatten().map(|name| member_blob(name, None)).collect::<Result<_, _>>()?;
        documents::read_config(&member_blob(config, config_digest)?, layers)
    }

    fn read_oci_layout(&self, files: &Rc<LocalFiles>) -> io::Result<ImageContents> {
        let mut index: IndexOrManifest = documents::parse(&read_document(files, OCI_INDEX)?, OCI_INDEX)?;
        let tags_of = |manifest: &Descriptor| {
            manifest.annotations.iter().filter_map(|annotations| annotations.get(TAG_ANNOTATION).cloned()).collect()
        };
        index.manifests = Some(self.select_by_tag(index.manifests.unwrap_or_default(), tags_of)?);
        let blob_path = |digest: &Digest| format!("blobs/{}", digest.to_string().replace(':', "/"));
        documents::resolve_image(
            index,
            |manifest| read_document(files, &blob_path(&manifest.digest)),
            |descriptor| blob(files, blob_path(&descriptor.digest), Some(descriptor.digest.clone()), descriptor.size),
        )
    }

    /// Returns the images that have the requested tag, and fails if there is none.
    ///
    /// If no tag was requested, it returns all images if they have the same tags, and otherwise those tagged `latest`.
    fn select_by_tag<T>(&self, mut images: Vec<T>, tags_of: impl Fn(&T) -> Vec<String>) -> io::Result<Vec<T>> {
        let tag_lists: BTreeSet<_> = images.iter().map(&tags_of).collect();
        let wanted = self.tag.as_deref().unwrap_or("latest");
        let is_wanted =
            |tag: &String| tag == wanted || tag.parse::<ImageName>().is_ok_and(|name| wanted.parse() == Ok(name));
        if self.tag.is_some() || tag_lists.len() > 1 {
            images.retain(|image| tags_of(image).iter().any(is_wanted));
        }
        if !images.is_empty() {
            return Ok(images);
        }
        let tags: Vec<_> = tag_lists.into_iter().flatten().collect();
        if tags.is_empty() {
            return Err(malformed("it holds no such image"));
        }
        Err(malformed(format!("name one of its images as PATH:TAG; its tags are {}", tags.join(", "))))
    }
}

fn read_document(files: &LocalFiles, name: &str) -> io::Result<Vec<u8>> {
    documents::read_document(files.member(name)?)
}

/// Returns the blob whose content is the file `name`.
fn blob(files: &Rc<LocalFiles>, name: String, digest: Option<Digest>, size: u64) -> Blob {
    let files = files.clone();
    Blob { size, digest, open: Box::new(move || Ok(Box::new(files.member(&name)?))) }
}
