//! Reads the guest's `/etc/passwd` and `/etc/group`.

use std::fs;

use rustix::process::Gid;

/// The fields of a line of `/etc/passwd` or `/etc/group`.
pub struct Entry(Vec<String>);

impl Entry {
    fn all(file: &str) -> Vec<Self> {
        let text = fs::read_to_string(file).unwrap_or_default();
        text.lines().map(|line| Self(line.split(':').map(str::to_owned).collect())).collect()
    }

    /// Finds the entry for a name, or for an id that is written as `#ID`.
    pub fn find(file: &str, wanted: &str) -> Option<Self> {
        let (field, value) = wanted.strip_prefix('#').map_or((0, wanted), |id| (2, id));
        Self::all(file).into_iter().find(|entry| entry.text(field) == value)
    }

    pub fn text(&self, field: usize) -> &str {
        self.0.get(field).map_or("", String::as_str)
    }

    pub fn number(&self, field: usize) -> Result<u32, String> {
        self.text(field).parse().map_err(|_| format!("the entry of {} is malformed", self.text(0)))
    }
}

/// Returns the groups of the user `name`, whose primary group is `gid`.
pub fn groups_of(name: &str, gid: u32) -> Vec<Gid> {
    let memberships =
        Entry::all("/etc/group").into_iter().filter(|group| group.text(3).split(',').any(|one| one == name));
    memberships.filter_map(|group| group.number(2).ok()).chain([gid]).map(Gid::from_raw).collect()
}
