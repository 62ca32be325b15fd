//! An image's file tree in memory, to which its layers are applied in order. No path in it is ever used on the host.

use std::collections::BTreeMap;
use std::io;

use rustix::fs::FileType;

use crate::image::limits::UnpackLimits;
use crate::image::malformed;

/// The index of the root folder in [`Tree::nodes`].
pub const ROOT: usize = 0;
const MAX_NAME_BYTES: usize = 255;
const MAX_SYMLINKS: usize = 40;
/// The prefix of an OCI whiteout: `.wh.NAME` deletes `NAME` from the lower layers.
const WHITEOUT_PREFIX: &[u8] = b".wh.";
/// What follows that prefix in an opaque whiteout, which deletes everything that the lower layers have in its folder.
const OPAQUE_SUFFIX: &[u8] = b".wh..opq";

/// The location of a file's content on the disk: its first block, and its size in bytes.
#[derive(Clone, Copy, Default)]
pub struct Extent {
    pub block: u32,
    pub size: u64,
}

/// A file, folder or other object, which becomes an inode. It may have several names, or none.
pub struct Node {
    pub kind: FileType,
    pub permissions: u32,
    pub uid: u32,
    pub gid: u32,
    pub mtime: u64,
    /// The extended attributes, already encoded for EROFS.
    pub xattrs: Vec<u8>,
    pub data: NodeData,
}

/// The part of a node that depends on its type.
pub enum NodeData {
    Folder(Children),
    File(Extent),
    Symlink(Vec<u8>),
    /// A device with its number, or a FIFO with 0.
    Special(u32),
}

/// The entries of a folder, by name.
pub type Children = BTreeMap<Box<[u8]>, Child>;

/// An entry of a folder.
#[derive(Clone, Copy)]
pub struct Child {
    /// The entry's index in [`Tree::nodes`].
    pub node: usize,
    /// The latest layer that has this entry or something below it. A whiteout does not delete entries of its own layer.
    layer: usize,
}

/// How the path of a folder is looked up.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Lookup {
    /// A symlink on the path ends the lookup without a result.
    NoFollow,
    /// Symlinks are followed, within the image.
    Follow,
    /// Symlinks are followed, and missing folders are created, since a layer need not list a file's ancestors. Each
    /// folder on the path is marked as part of the current layer.
    Create,
}

/// A tar entry that deletes something from the lower layers.
pub struct Whiteout<'p> {
    /// The components of the path of the whiteout's folder.
    folder: Vec<&'p [u8]>,
    /// The whiteout's name without its prefix.
    target: &'p [u8],
}

impl<'p> Whiteout<'p> {
    /// Returns `None` if `path` is that of an ordinary entry.
    pub fn parse(path: &'p [u8]) -> Option<Self> {
        let (folder, name) = split_path(path);
        Some(Self { folder, target: name?.strip_prefix(WHITEOUT_PREFIX)? })
    }
}

/// The file tree that the layers so far add up to.
pub struct Tree {
    /// Every node that has been added, including those that no longer have a name.
    pub nodes: Vec<Node>,
    /// The number of the layer that is being applied, from 1.
    layer: usize,
    limits: UnpackLimits,
    /// This and `metadata_bytes` count what has been used of `limits`.
    entries: usize,
    metadata_bytes: usize,
}

/// Returns the node for a folder that no layer lists, but that the path of an entry implies.
fn implied_folder() -> Node {
    let data = NodeData::Folder(Children::new());
    Node { kind: FileType::Directory, permissions: 0o755, uid: 0, gid: 0, mtime: 0, xattrs: Vec::new(), data }
}

/// Splits `path` into the components of its parent and its last component, which is `None` for the root. `..` is
/// resolved textually, and cannot lead above the root.
fn split_path(path: &[u8]) -> (Vec<&[u8]>, Option<&[u8]>) {
    let mut names = Vec::new();
    for name in path.split(|byte| *byte == b'/') {
        match name {
            b"" | b"." => {}
            b".." => {
                names.pop();
            }
            name => names.push(name),
        }
    }
    let last = names.pop();
    (names, last)
}

impl Tree {
    /// Returns a tree that has only the root folder.
    pub fn new(limits: UnpackLimits) -> Self {
        Self { nodes: vec![implied_folder()], layer: 0, limits, entries: 0, metadata_bytes: 0 }
    }

    /// Starts the next layer. Call it before that layer's entries are applied.
    pub fn begin_layer(&mut self) {
        self.layer += 1;
    }

    /// Adds `node` at `path`, in place of whatever is there. A folder that replaces a folder keeps its children.
    pub fn add(&mut self, path: &[u8], mut node: Node) -> io::Result<()> {
        let (parent, name) = split_path(path);
        // An entry for the root is ignored, because the guest's overlay gives the root its attributes.
        let Some(name) = name else { return self.count_entry(0) };
        let folder = self.create_folder(&parent)?;
        if let NodeData::Folder(children) = &mut node.data
            && let Some(earlier) = self.child(folder, name).and_then(|child| self.children_mut(child.node))
        {
            *children = std::mem::take(earlier);
        }
        let node = self.push_node(name, node)?;
        self.set_child(folder, name, node);
        Ok(())
    }

    /// Adds `path` as another name for the node at `target`, which must not be a folder.
    pub fn add_hard_link(&mut self, path: &[u8], target: &[u8]) -> io::Result<()> {
        let (parent, name) = split_path(path);
        let target = self.find_node(target)?.filter(|node| self.nodes[*node].kind != FileType::Directory);
        let (Some(target), Some(name)) = (target, name) else {
            return Err(malformed("it is a hard link to nothing, or to a folder"));
        };
        check_name_length(name)?;
        self.count_entry(name.len())?;
        let folder = self.create_folder(&parent)?;
        self.set_child(folder, name, target);
        Ok(())
    }

    /// Deletes what `whiteout` names from the lower layers. A whiteout of something that does not exist has no effect.
    pub fn apply_whiteout(&mut self, whiteout: &Whiteout<'_>) -> io::Result<()> {
        self.count_entry(0)?;
        // A layer that replaces a folder with a symlink may go on to list whiteouts for the folder's old content. They
        // must not delete anything in the symlink's target.
        let Some(folder) = self.find_folder(&whiteout.folder, Lookup::NoFollow)? else { return Ok(()) };
        if whiteout.target == OPAQUE_SUFFIX {
            self.remove_lower_layers_in(folder);
        } else if let Some(child) = self.child(folder, whiteout.target).filter(|child| child.layer == self.layer) {
            self.remove_lower_layers_in(child.node);
        } else if let Some(children) = self.children_mut(folder) {
            children.remove(whiteout.target);
        }
        Ok(())
    }

    /// Returns the entries of `node`, or `None` if it is not a folder.
    fn children_mut(&mut self, node: usize) -> Option<&mut Children> {
        if let NodeData::Folder(children) = &mut self.nodes[node].data { Some(children) } else { None }
    }

    fn child(&self, folder: usize, name: &[u8]) -> Option<Child> {
        let NodeData::Folder(children) = &self.nodes[folder].data else { return None };
        children.get(name).copied()
    }

    /// Makes `name` in `folder` refer to `node`, as part of the current layer.
    fn set_child(&mut self, folder: usize, name: &[u8], node: usize) {
        let child = Child { node, layer: self.layer };
        if let Some(children) = self.children_mut(folder) {
            children.insert(name.into(), child);
        }
    }

    /// Counts one entry with this much metadata, and fails if that exceeds the limits.
    fn count_entry(&mut self, metadata_bytes: usize) -> io::Result<()> {
        self.entries += 1;
        self.metadata_bytes += metadata_bytes;
        if self.entries > self.limits.entries || self.metadata_bytes > self.limits.metadata_bytes {
            return Err(malformed(format!(
                "the image has more than {} entries, or {} MiB of names and attributes; use a smaller one",
                self.limits.entries,
                self.limits.metadata_bytes >> 20
            )));
        }
        Ok(())
    }

    /// Stores a node that will be called `name`, and returns its index. It does not add the node to any folder.
    fn push_node(&mut self, name: &[u8], node: Node) -> io::Result<usize> {
        check_name_length(name)?;
        let target_length = if let NodeData::Symlink(target) = &node.data { target.len() } else { 0 };
        self.count_entry(name.len() + target_length + node.xattrs.len())?;
        self.nodes.push(node);
        Ok(self.nodes.len() - 1)
    }

    /// Returns the node at `path`. Symlinks are followed, except in the last component.
    fn find_node(&mut self, path: &[u8]) -> io::Result<Option<usize>> {
        let (parent, name) = split_path(path);
        let (Some(folder), Some(name)) = (self.find_folder(&parent, Lookup::Follow)?, name) else { return Ok(None) };
        Ok(self.child(folder, name).map(|child| child.node))
    }

    /// Returns the folder at the path with the components `names`, or `None` if the path does not lead to one.
    fn find_folder(&mut self, names: &[&[u8]], lookup: Lookup) -> io::Result<Option<usize>> {
        // The components that remain, with the next one last.
        let mut pending: Vec<_> = names.iter().rev().map(|name| name.to_vec()).collect();
        let mut ancestors = Vec::new();
        let mut current = ROOT;
        let mut symlinks_followed = 0;
        while let Some(name) = pending.pop() {
            let node = match (&name[..], self.child(current, &name)) {
                (b"" | b".", _) => continue,
                (b"..", _) => {
                    current = ancestors.pop().unwrap_or(ROOT);
                    continue;
                }
                (_, Some(child)) => child.node,
                (_, None) if lookup == Lookup::Create => self.push_node(&name, implied_folder())?,
                (_, None) => return Ok(None),
            };
            match &self.nodes[node].data {
                NodeData::Folder(_) => {
                    if lookup == Lookup::Create {
                        self.set_child(current, &name, node);
                    }
                    ancestors.push(current);
                    current = node;
                }
                NodeData::Symlink(target) if lookup != Lookup::NoFollow && symlinks_followed < MAX_SYMLINKS => {
                    symlinks_followed += 1;
                    if target.starts_with(b"/") {
                        ancestors.clear();
                        current = ROOT;
                    }
                    pending.extend(target.rsplit(|byte| *byte == b'/').map(<[u8]>::to_vec));
                }
                _ => return Ok(None),
            }
        }
        Ok(Some(current))
    }

    /// Returns the folder at a path, and creates it and its ancestors if they are missing.
    fn create_folder(&mut self, names: &[&[u8]]) -> io::Result<usize> {
        self.find_folder(names, Lookup::Create)?.ok_or_else(|| malformed("one of its parents is not a folder"))
    }

    /// Removes everything below `folder` that is not part of the current layer.
    fn remove_lower_layers_in(&mut self, folder: usize) {
        let layer = self.layer;
        let mut pending = vec![folder];
        while let Some(folder) = pending.pop() {
            if let Some(children) = self.children_mut(folder) {
                children.retain(|_, child| child.layer == layer);
                pending.extend(children.values().map(|child| child.node));
            }
        }
    }
}

fn check_name_length(name: &[u8]) -> io::Result<()> {
    if name.len() > MAX_NAME_BYTES {
        return Err(malformed(format!("a name is longer than {MAX_NAME_BYTES} bytes")));
    }
    Ok(())
}
