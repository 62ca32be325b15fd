//! Fills a [`GitProbe`] with a repository's files as the undo will leave them.

use std::io;
use std::path::Path;

use rustix::fs::FileType;

use super::probe::GitProbe;
use super::repository::{ALTERNATES, Repository, SHALLOW};
use crate::git_objects::ObjectFile;
use crate::journal::undo::shadow_tree::{ContentSource, FileId, When};

impl Repository<'_, '_> {
    /// Returns a probe that has the wanted version of the object store.
    pub fn probe(&mut self) -> io::Result<GitProbe> {
        let Some((git, objects)) = self.journal.git.as_ref().zip(self.get(When::Wanted, "objects")?) else {
            return Ok(GitProbe::unavailable());
        };
        let config = String::from_utf8_lossy(&self.read(When::Wanted, "config")?.unwrap_or_default()).to_lowercase();
        let is_sha256 = config.lines().any(|line| line.split_whitespace().collect::<String>() == "objectformat=sha256");
        let mut probe = GitProbe::new(git, is_sha256)?;
        self.tree.load_entries(objects)?;
        for (name, slot) in self.tree.files[objects].entries.clone() {
            let Some(id) = slot.wanted.filter(|id| self.tree.state(*id).is_folder()) else { continue };
            let folder = Path::new("objects").join(&name);
            let file = &self.tree.files[id];
            let is_in_view = file.on_disk.as_ref().is_some_and(|path| self.disk.views.containing(path).is_some());
            // A folder of loose objects that the undo does not involve is linked as a whole.
            match file.on_disk.as_ref().filter(|_| name.len() == 2 && file.entries.is_empty() && !is_in_view) {
                Some(untouched) => probe.link(&folder, untouched)?,
                None => {
                    self.load(&folder)?;
                    for (name, id) in self.files(When::Wanted, &folder)? {
                        if ObjectFile::at(&name).is_some() {
                            probe.is_partial_clone |= name.extension().is_some_and(|extension| extension == "promisor");
                            self.add_to_probe(&probe, &name, id)?;
                        }
                    }
                }
            }
        }
        let alternates =
            String::from_utf8_lossy(&self.read(When::Wanted, ALTERNATES)?.unwrap_or_default()).into_owned();
        let store = self.path_of("objects".as_ref());
        let absolute: String = alternates.lines().map(|line| format!("{}\n", store.join(line).display())).collect();
        probe.write(ALTERNATES.as_ref(), &mut absolute.as_bytes())?;
        if let Some(id) = self.get(When::Wanted, SHALLOW)? {
            self.add_to_probe(&probe, SHALLOW.as_ref(), id)?;
        }
        Ok(probe)
    }

    /// Gives the probe a file's wanted content.
    /// It makes a symlink instead of a copy if some file has exactly that content.
    pub fn add_to_probe(&self, probe: &GitProbe, name: &Path, id: FileId) -> io::Result<()> {
        let present = self.version(When::Present, id);
        let wanted = self.version(When::Wanted, id);
        match &wanted.source {
            _ if wanted.state.kind() != FileType::RegularFile => Ok(()),
            ContentSource::Disk(path) if wanted.state.size == present.state.size => {
                probe.link(name, &self.disk.real_path(path)?)
            }
            ContentSource::Lower(origin) => probe.link(name, &self.disk.find_lower(origin)?.path),
            ContentSource::Saved(saved) => probe.link(name, &self.journal.path_of_saved(saved)),
            _ => match self.journal.open_content(self.disk, wanted)? {
                Some(mut content) => probe.write(name, &mut content),
                None => Ok(()),
            },
        }
    }
}
