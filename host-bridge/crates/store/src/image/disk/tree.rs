//! An image's names in memory, as each layer changes them. No path means anything on the host.

use std::collections::BTreeMap;
use std::io;

use rustix::fs::FileType;

use crate::image::limits::Limits;
use crate::image::malformed;

pub const ROOT: usize = 0;
const MAX_NAME: usize = 255;
const MAX_SYMLINKS: usize = 40;
const WHITEOUT: &[u8] = b".wh.";
/// What follows that in the marker of a folder that hides all below it.
const OPAQUE: &[u8] = b".wh..opq";

/// Where a file's content lies on the disk.
#[derive(Clone, Copy, Default)]
pub struct Extent {
    pub block: u32,
    pub size: u64,
}

pub struct Node {
    pub kind: FileType,
    pub permissions: u32,
    pub uid: u32,
    pub gid: u32,
    pub modified: u64,
    /// As the disk stores them.
    pub xattrs: Vec<u8>,
    pub body: Body,
}

pub enum Body {
    Folder(Children),
    File(Extent),
    Symlink(Vec<u8>),
    /// With its device number.
    Special(u32),
}

pub type Children = BTreeMap<Box<[u8]>, Child>;

#[derive(Clone, Copy)]
pub struct Child {
    pub node: usize,
    /// The last layer to have it, or something below it. A whiteout spares what its own layer has.
    layer: usize,
}

/// What finding a folder may do on the way.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Way {
    Literal,
    ThroughLinks,
    /// It also makes the folders that a layer leaves unsaid.
    Making,
}

pub struct Tree {
    /// Also those that have lost all their names.
    pub nodes: Vec<Node>,
    layer: usize,
    limits: Limits,
    entries: usize,
    metadata_bytes: usize,
}

fn implied_folder() -> Node {
    let body = Body::Folder(Children::new());
    Node { kind: FileType::Directory, permissions: 0o755, uid: 0, gid: 0, modified: 0, xattrs: Vec::new(), body }
}

/// The names on the way, and the last one, which the root has not. `..` cannot climb above the root.
fn split(path: &[u8]) -> (Vec<&[u8]>, Option<&[u8]>) {
    let mut names = Vec::new();
    for name in path.split(|byte| *byte == b'/') {
        match name {
            b"" | b"." => {}
            b".." => drop(names.pop()),
            name => names.push(name),
        }
    }
    let last = names.pop();
    (names, last)
}

impl Tree {
    pub fn new(limits: Limits) -> Self {
        Self { nodes: vec![implied_folder()], layer: 0, limits, entries: 0, metadata_bytes: 0 }
    }

    pub fn begin_layer(&mut self) {
        self.layer += 1;
    }

    fn children(&mut self, node: usize) -> Option<&mut Children> {
        if let Body::Folder(children) = &mut self.nodes[node].body { Some(children) } else { None }
    }

    fn child(&mut self, folder: usize, name: &[u8]) -> Option<Child> {
        self.children(folder)?.get(name).copied()
    }

    fn count(&mut self, metadata_bytes: usize) -> io::Result<()> {
        (self.entries, self.metadata_bytes) = (self.entries + 1, self.metadata_bytes + metadata_bytes);
        let Limits { entries, metadata_bytes, .. } = self.limits;
        if self.entries > entries || self.metadata_bytes > metadata_bytes {
            let mib = metadata_bytes >> 20;
            return Err(malformed(format!(
                "the image has more than {entries} entries, or {mib} MiB of names and attributes; take a smaller one"
            )));
        }
        Ok(())
    }

    fn name(&mut self, folder: usize, name: &[u8], node: usize) {
        let child = Child { node, layer: self.layer };
        self.children(folder).map(|children| children.insert(name.into(), child));
    }

    fn store(&mut self, name: &[u8], node: Node) -> io::Result<usize> {
        let target = if let Body::Symlink(target) = &node.body { target.len() } else { 0 };
        self.count(check_name(name)? + target + node.xattrs.len())?;
        self.nodes.push(node);
        Ok(self.nodes.len() - 1)
    }

    fn find_folder(&mut self, names: &[&[u8]], way: Way) -> io::Result<Option<usize>> {
        let mut ahead: Vec<_> = names.iter().rev().map(|name| name.to_vec()).collect();
        let (mut behind, mut here, mut symlinks) = (Vec::new(), ROOT, 0);
        while let Some(name) = ahead.pop() {
            let node = match (&name[..], self.child(here, &name)) {
                (b"" | b".", _) => continue,
                (b"..", _) => {
                    here = behind.pop().unwrap_or(ROOT);
                    continue;
                }
                (_, Some(child)) => child.node,
                (_, None) if way == Way::Making => self.store(&name, implied_folder())?,
                (_, None) => return Ok(None),
            };
            match &self.nodes[node].body {
                Body::Folder(_) => {
                    (way == Way::Making).then(|| self.name(here, &name, node));
                    behind.push(std::mem::replace(&mut here, node));
                }
                Body::Symlink(target) if way != Way::Literal && symlinks < MAX_SYMLINKS => {
                    symlinks += 1;
                    if target.starts_with(b"/") {
                        (behind, here) = (Vec::new(), ROOT);
                    }
                    ahead.extend(target.rsplit(|byte| *byte == b'/').map(<[u8]>::to_vec));
                }
                _ => return Ok(None),
            }
        }
        Ok(Some(here))
    }

    fn make_folder(&mut self, names: &[&[u8]]) -> io::Result<usize> {
        self.find_folder(names, Way::Making)?.ok_or_else(|| malformed("it lies below something that is no folder"))
    }

    /// Replaces what has that path, but a folder keeps the children of a folder.
    pub fn add(&mut self, path: &[u8], mut node: Node) -> io::Result<()> {
        let (names, name) = split(path);
        // The overlay gives the root its attributes.
        let Some(name) = name else { return self.count(0) };
        let folder = self.make_folder(&names)?;
        if let Body::Folder(children) = &mut node.body
            && let Some(earlier) = self.child(folder, name).and_then(|child| self.children(child.node))
        {
            *children = std::mem::take(earlier);
        }
        let node = self.store(name, node)?;
        self.name(folder, name, node);
        Ok(())
    }

    pub fn link(&mut self, path: &[u8], target: &[u8]) -> io::Result<()> {
        let ((names, name), (target_names, target_name)) = (split(path), split(target));
        let target = self.find_folder(&target_names, Way::ThroughLinks)?.zip(target_name);
        let target = target.and_then(|(folder, name)| self.child(folder, name));
        let target = target.filter(|target| self.nodes[target.node].kind != FileType::Directory);
        let (target, name) =
            target.zip(name).ok_or_else(|| malformed("it is a hard link to nothing, or to a folder"))?;
        self.count(check_name(name)?)?;
        let folder = self.make_folder(&names)?;
        self.name(folder, name, target.node);
        Ok(())
    }

    /// False if `path` is none.
    pub fn apply_whiteout(&mut self, path: &[u8]) -> io::Result<bool> {
        let (names, name) = split(path);
        let Some(hidden) = name.and_then(|name| name.strip_prefix(WHITEOUT)) else { return Ok(false) };
        self.count(0)?;
        // A layer that turns a folder into a symlink may go on to list what the folder had.
        let Some(folder) = self.find_folder(&names, Way::Literal)? else { return Ok(true) };
        match self.child(folder, hidden) {
            _ if hidden == OPAQUE => self.drop_lower_layers_in(folder),
            Some(child) if child.layer == self.layer => self.drop_lower_layers_in(child.node),
            _ => drop(self.children(folder).map(|children| children.remove(hidden))),
        }
        Ok(true)
    }

    fn drop_lower_layers_in(&mut self, folder: usize) {
        let (layer, mut pending) = (self.layer, vec![folder]);
        while let Some(folder) = pending.pop() {
            if let Some(children) = self.children(folder) {
                children.retain(|_, child| child.layer == layer);
                pending.extend(children.values().map(|child| child.node));
            }
        }
    }
}

/// Returns its length.
fn check_name(name: &[u8]) -> io::Result<usize> {
    if name.len() > MAX_NAME {
        Err(malformed(format!("a name is longer than {MAX_NAME} bytes")))
    } else {
        Ok(name.len())
    }
}
