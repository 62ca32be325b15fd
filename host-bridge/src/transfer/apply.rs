//! Carries the planned changes out: one side sends the content of each file, in order, and the other puts it in place.

use std::io::{self, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::entry::{self, Entry};
use super::ignored::PARTIAL;
use super::plan::{Change, Outcome};
use super::side::Side;
use super::wire::{self, Wire};

/// Comes before a file's bytes.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Heading {
    size: u64,
    mode: u32,
}

fn has_content(change: &Change) -> bool {
    matches!(change.wanted, Some(Entry::File { .. }))
}

/// A file that has changed or gone since it was listed goes out wrong, which its digest shows.
pub fn send_contents(
    side: &mut Side<'_>,
    changes: &[Change],
    wire: &mut Wire<impl Read, impl Write>,
) -> io::Result<()> {
    for change in changes.iter().filter(|change| has_content(change)) {
        match side.folder.open_file(&change.place).and_then(|file| Ok((file.metadata()?, file))) {
            Ok((stat, file)) => {
                wire.queue(&Heading { size: stat.len(), mode: stat.mode() })?;
                io::copy(&mut file.chain(io::repeat(0)).take(stat.len()), &mut wire.writer)?;
            }
            Err(_) => wire.queue(&Heading::default())?,
        }
    }
    wire.writer.flush()
}

/// Adds an outcome for each change, as far as it gets.
pub fn receive(
    side: &mut Side<'_>,
    changes: &[Change],
    wire: &mut Wire<impl Read, impl Write>,
    outcomes: &mut Vec<Outcome>,
) -> io::Result<()> {
    let mut lacks_objects = false;
    for change in changes {
        let heading: Heading = if has_content(change) { wire.receive()? } else { Heading::default() };
        let room =
            rustix::fs::statvfs(side.settings.workspace()).map(|disk| disk.f_bavail.saturating_mul(disk.f_frsize))?;
        if heading.size > room {
            let path = vmtool_base::text::excerpt(&change.place.to_string_lossy());
            return Err(io::Error::other(format!("there is no room for {path}; free some, or ignore that file")));
        }
        let mut content = wire.reader.by_ref().take(heading.size);
        let outcome = match change.place.git_folder() {
            Some(_) if lacks_objects => Outcome::Refused("git's objects did not all arrive".to_owned()),
            _ => make(side, change, heading.mode, &mut content)
                .unwrap_or_else(|error| Outcome::Refused(side.explain(&error))),
        };
        side.folder.remove(PARTIAL.as_ref()).ok();
        io::copy(&mut content, &mut io::sink())?;
        if content.limit() > 0 {
            return Err(wire::cut());
        }
        lacks_objects |= outcome != Outcome::Done && change.place.is_git_object();
        outcomes.push(outcome);
    }
    Ok(())
}

fn make(
    side: &mut Side<'_>,
    Change { place, expected, wanted }: &Change,
    mode: u32,
    content: impl Read,
) -> io::Result<Outcome> {
    let partial = Path::new(PARTIAL);
    match wanted {
        Some(Entry::File { executable, .. }) => {
            let with_bit = |mode: u32| if *executable { mode | 0o100 | (mode & 0o044) >> 2 } else { mode & !0o111 };
            side.folder.make_file(partial, with_bit(mode | 0o400), content)?;
            if side.look(partial, place)? != *wanted {
                return Ok(Outcome::Refused("it changed while it was being sent; try again".to_owned()));
            }
            if let (Some(Entry::File { executable: was_executable, .. }), Some(old)) =
                (expected, side.folder.mode(place)?)
            {
                side.folder.set_permissions(partial, if was_executable == executable { old } else { with_bit(old) })?;
            }
        }
        Some(Entry::Link(target)) => side.folder.make_link(partial, &entry::decode(target))?,
        _ => {}
    }
    // As late as can be, since the user may be editing.
    let present = side.look(place, place)?;
    if present != *expected {
        return Ok(if present == *wanted { Outcome::Done } else { Outcome::Conflict });
    }
    let is_folder = |entry: &Option<Entry>| *entry == Some(Entry::Folder);
    if present.is_some() && (wanted.is_none() || is_folder(wanted) || is_folder(&present)) {
        match side.folder.remove(place) {
            // It stays for what the receiver has put there.
            Err(error) if error.kind() == io::ErrorKind::DirectoryNotEmpty => {
                return Ok(if wanted.is_none() { Outcome::Done } else { Outcome::Conflict });
            }
            removed => removed?,
        }
    }
    let placed = match wanted {
        None => Ok(()),
        Some(Entry::Folder) => side.folder.make_folders(place),
        Some(_) => {
            side.folder.make_folders(place.parent().unwrap_or(place)).and_then(|()| side.folder.rename(partial, place))
        }
    };
    match placed {
        Err(error) if error.kind() == io::ErrorKind::NotADirectory => Ok(Outcome::Conflict),
        placed => placed.map(|()| Outcome::Done),
    }
}
