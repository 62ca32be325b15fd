//! `vmtool upload` and `vmtool download`.
//!
//! Both sides list their files. The near side compares the lists with what both had after the last transfer, which tells
//! who has changed what, and decides. It trusts nothing that the far side says.

mod apply;
mod base;
mod entry;
mod ignored;
mod plan;
mod side;
mod wire;

use std::io::{self, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use vmtool_settings::Settings;

pub use entry::{Entry, Place};
pub use plan::Change;
pub use plan::Outcome;
pub use wire::is_cut;

use base::Base;
use entry::Listing;
use side::Side;
use wire::Wire;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Direction {
    Upload,
    Download,
}

#[derive(Clone, Copy, Default)]
pub struct Manner {
    pub is_dry_run: bool,
    /// The sender's files replace the receiver's edits.
    pub is_forced: bool,
}

/// The far side's first message.
#[derive(Serialize, Deserialize)]
struct FarFolder {
    path: PathBuf,
    /// Differs if the folder is made anew, as in a new pod. Its files must not then pass for deleted.
    identity: String,
}

#[derive(Default)]
pub struct Report {
    /// The far side chose this text.
    pub far_folder: PathBuf,
    pub done: Vec<Change>,
    /// What was left as it is, though the sender has changed it.
    pub left: Vec<(Place, Outcome)>,
    /// What the sender may not or cannot read, and why.
    pub withheld: Vec<(Place, String)>,
    /// On what a download has changed, and how to take it back.
    pub receipt: Option<String>,
}

/// The near side's part. `report` holds what was done, even if it fails.
pub fn lead(
    settings: &Settings,
    direction: Direction,
    manner: Manner,
    (reader, writer): (impl Read, impl Write),
    report: &mut Report,
) -> io::Result<()> {
    let mut wire = Wire::new(reader, writer);
    let mut here = Side::open(settings, true)?;
    if direction == Direction::Download && !manner.is_dry_run {
        here.prepare_to_receive("download")?;
    }
    let far: FarFolder = wire.receive()?;
    let mut base = Base::load(settings, &far)?;
    report.far_folder = far.path;
    wire.send_all(base.entries.keys())?;
    // While the far side makes its own.
    let mut ours = here.list(base.entries.keys().cloned())?;
    let theirs: Listing = wire.receive_all()?.into_iter().collect();
    here.add_present(theirs.keys().cloned(), &mut ours)?;

    let (sender, receiver) = match direction {
        Direction::Upload => (&ours, &theirs),
        Direction::Download => {
            here.mark_ignored(&theirs, &mut ours)?;
            (&theirs, &ours)
        }
    };
    report.withheld = sender.iter().filter_map(|(place, entry)| Some((place.clone(), entry.why_withheld()?))).collect();
    let (changes, left) = plan::plan(sender, receiver, &mut base.entries, manner.is_forced);
    report.left = left;
    if manner.is_dry_run {
        report.done = changes;
        return wire.send_all::<Change>([]);
    }

    let mut outcomes = Vec::new();
    let carried = wire.send_all(&changes).and_then(|()| match direction {
        Direction::Upload => apply::send_contents(&mut here, &changes, &mut wire)
            .and_then(|()| wire.receive_all())
            .map(|all| outcomes = all),
        Direction::Download => apply::receive(&mut here, &changes, &mut wire, &mut outcomes),
    });
    for (change, outcome) in changes.into_iter().zip(outcomes) {
        if outcome == Outcome::Done {
            plan::note(&mut base.entries, &change.place, change.wanted.as_ref());
            report.done.push(change);
        } else {
            report.left.push((change.place, outcome));
        }
    }
    report.receipt = here.close();
    carried.and(base.save())
}

/// The far side's part. What the user uploads is their own, so the guard only keeps secrets from being sent.
pub fn follow(settings: &Settings, direction: Direction, (reader, writer): (impl Read, impl Write)) -> io::Result<()> {
    let mut wire = Wire::new(reader, writer);
    let mut here = Side::open(settings, direction == Direction::Download)?;
    if direction == Direction::Upload {
        here.prepare_to_receive("upload")?;
    }
    let stat = settings.workspace().metadata()?;
    let identity = format!(
        "{} {:?}",
        stat.ino(),
        stat.created().ok().and_then(|time| time.duration_since(std::time::UNIX_EPOCH).ok())
    );
    wire.send(&FarFolder { path: settings.workspace().to_owned(), identity })?;
    let known = wire.receive_all()?;
    wire.send_all(&here.list(known)?)?;
    let changes = wire.receive_all()?;
    if direction == Direction::Download {
        return apply::send_contents(&mut here, &changes, &mut wire);
    }
    let mut outcomes = Vec::new();
    let received = apply::receive(&mut here, &changes, &mut wire, &mut outcomes);
    here.close();
    received.and_then(|()| wire.send_all(outcomes))
}
