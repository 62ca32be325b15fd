//! `vmtool upload` and `vmtool download`.
//!
//! Both ends list their files. The local end compares the listings with its record of what both had after the last
//! transfer, which shows who has changed what, and plans the changes. It trusts nothing that the remote end says.
//!
//! The messages are, in order: the remote folder, the paths in the record, the remote listing, the planned changes, the
//! files' contents and, for an upload, the outcomes. Other releases read them, so they must keep their form.

mod apply;
pub mod archive;
mod endpoint;
mod listing;
mod plan;
mod record;
mod report;
mod wire;

use std::io::{self, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::UNIX_EPOCH;

use serde::{Deserialize, Serialize};
use vmtool_settings::Settings;
use vmtool_store::journal::JournalStore;

pub use record::forget_pod;
pub use report::TransferReport;
pub use wire::is_disconnect;

use endpoint::{Endpoint, Guard, View};
use listing::Listing;
use plan::{Change, ChangeOutcome};
use record::TransferRecord;
use wire::Wire;

/// Which way the files go, as seen from the local machine.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Direction {
    Upload,
    Download,
}

/// The flags of a transfer. Only the local end knows them.
#[derive(Clone, Default)]
pub struct TransferOptions {
    /// The changes are only planned and reported.
    pub is_dry_run: bool,
    /// The sender's files replace the receiver's edits.
    pub is_forced: bool,
    /// The uid of the pod, if the remote machine is one. A pod stands in for a local VM, so the transfer then sees and
    /// changes the workspace as a VM does, and waits for other transfers.
    pub pod: Option<String>,
}

/// The remote end's first message, which describes its workspace.
#[derive(Serialize, Deserialize)]
struct RemoteFolder {
    path: PathBuf,
    /// The folder's inode number and creation time. They differ if it has been made anew, as in a new pod, and the files
    /// that it lacks must then not count as deleted.
    identity: String,
}

/// Runs the local end of a transfer. `report` holds what was done, even if it fails.
pub fn run_local_end(
    settings: &Settings,
    direction: Direction,
    options: TransferOptions,
    (reader, writer): (impl Read, impl Write),
    report: &mut TransferReport,
) -> io::Result<()> {
    let mut wire = Wire::new(reader, writer);
    let view = if options.pod.is_some() { View::Guest } else { View::Host };
    let is_receiving = direction == Direction::Download && !options.is_dry_run;
    let _lock = is_receiving.then(|| endpoint::lock_workspace(settings, options.pod.is_some())).transpose()?;
    let mut endpoint = Endpoint::open(settings, Guard::On, view)?;
    if is_receiving {
        endpoint.prepare_to_receive("download")?;
    }
    let remote_folder: RemoteFolder = wire.receive()?;
    let mut record = TransferRecord::load(settings, &remote_folder, options.pod.as_deref())?;
    report.remote_folder = remote_folder.path;
    wire.send_all(record.entries.keys())?;
    // The remote end makes its listing at the same time.
    let mut local = endpoint.list(record.entries.keys().cloned())?;
    let remote: Listing = wire.receive_all()?.into_iter().collect();
    endpoint.add_present(remote.keys().cloned(), &mut local)?;

    let (sender, receiver) = match direction {
        Direction::Upload => (&local, &remote),
        Direction::Download => {
            endpoint.mark_ignored(&remote, &mut local)?;
            (&remote, &local)
        }
    };
    report.withheld = sender.iter().filter_map(|(path, state)| Some((path.clone(), state.why_withheld()?))).collect();
    let (changes, skipped) = plan::plan(sender, receiver, &mut record.entries, options.is_forced);
    tracing::debug!(changes = changes.len(), skipped = skipped.len(), "the transfer is planned");
    report.skipped = skipped;
    if options.is_dry_run {
        report.done = changes;
        return wire.send_all::<Change>([]);
    }

    // What has been done is recorded even if the transfer is cut short.
    let mut outcomes = Vec::new();
    let result = carry_out(&mut endpoint, direction, &changes, &mut wire, &mut outcomes);
    for (change, outcome) in changes.into_iter().zip(outcomes) {
        if outcome == ChangeOutcome::Done {
            plan::set_state(&mut record.entries, &change.path, change.wanted.as_ref());
            report.done.push(change);
        } else {
            report.skipped.push((change.path, outcome));
        }
    }
    report.held = endpoint.held_paths();
    report.receipt = endpoint.close();
    let saved = record.save();
    result.and(saved)
}

/// Sends the plan to the remote end, and then moves the files. `outcomes` gets one for each change, as far as it is known.
fn carry_out(
    endpoint: &mut Endpoint<'_>,
    direction: Direction,
    changes: &[Change],
    wire: &mut Wire<impl Read, impl Write>,
    outcomes: &mut Vec<ChangeOutcome>,
) -> io::Result<()> {
    wire.send_all(changes)?;
    match direction {
        Direction::Upload => {
            apply::send_contents(endpoint, changes, wire)?;
            *outcomes = wire.receive_all()?;
            Ok(())
        }
        Direction::Download => apply::receive(endpoint, changes, wire, outcomes),
    }
}

/// Runs the remote end of a transfer.
pub fn run_remote_end(
    settings: &Settings,
    direction: Direction,
    (reader, writer): (impl Read, impl Write),
) -> io::Result<()> {
    let mut wire = Wire::new(reader, writer);
    // What the user uploads is their own, so here the guard only has to keep secrets from being sent.
    let guard = if direction == Direction::Download { Guard::On } else { Guard::Off };
    // The changes that a pod holds would be deleted with it, so they are sent too. The local end holds them again.
    let is_pod = settings.forwarded().is_some_and(|forwarded| forwarded.pod.is_some());
    let view = if is_pod && direction == Direction::Download { View::Guest } else { View::Host };
    let _lock = (direction == Direction::Upload).then(|| endpoint::lock_workspace(settings, false)).transpose()?;
    let mut endpoint = Endpoint::open(settings, guard, view)?;
    // What a pod starts with cannot be undone, or the next download would delete the whole project.
    let fills_new_pod = is_pod && !JournalStore::of(settings.user(), settings.workspace()).is_known();
    if direction == Direction::Upload && !fills_new_pod {
        endpoint.prepare_to_receive("upload")?;
    }
    let stat = settings.workspace().metadata()?;
    let created = stat.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    let identity = format!("{} {created:?}", stat.ino());
    wire.send(&RemoteFolder { path: settings.workspace().to_owned(), identity })?;
    let recorded_paths = wire.receive_all()?;
    wire.send_all(&endpoint.list(recorded_paths)?)?;
    let changes = wire.receive_all()?;
    if direction == Direction::Download {
        return apply::send_contents(&mut endpoint, &changes, &mut wire);
    }
    let mut outcomes = Vec::new();
    let received = apply::receive(&mut endpoint, &changes, &mut wire, &mut outcomes);
    endpoint.close();
    received?;
    wire.send_all(outcomes)
}
