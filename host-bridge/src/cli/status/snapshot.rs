//! The part of the status that says whether a VM would start from a snapshot.

use std::path::PathBuf;

use serde::Serialize;
use vmtool_base::text;
use vmtool_sandbox::vm::machine;
use vmtool_sandbox::vm::snapshot::SnapshotRecipe;
use vmtool_settings::BaseSettings;
use vmtool_store::kernel::Kernel;
use vmtool_store::snapshot::SnapshotStore;
use vmtool_vmm::control::MachineKind;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct SnapshotStatus {
    /// The state of the snapshot for these settings.
    state: SnapshotState,
    /// Why it could not be made or restored, if that has happened in the last day.
    last_failure: Option<String>,
    /// The folder of all snapshots.
    folder: PathBuf,
    /// Their total size.
    cached_bytes: u64,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "camelCase")]
enum SnapshotState {
    Off,
    Ready,
    Absent,
    /// It has failed so often that it is not made for now.
    Failed,
}

impl SnapshotStatus {
    pub fn of(settings: &BaseSettings, machine: Option<&MachineKind>) -> Self {
        let find_entry = || {
            let spec = machine::spec(settings, machine?.clone()).ok()?;
            Some(SnapshotRecipe::new(settings, &spec, &Kernel::cached_unverified(settings)?)?.entry)
        };
        let entry = find_entry();
        let state = match &entry {
            _ if !settings.uses_snapshots() => SnapshotState::Off,
            Some(entry) if entry.exists() => SnapshotState::Ready,
            Some(entry) if entry.is_given_up() => SnapshotState::Failed,
            _ => SnapshotState::Absent,
        };
        let store = SnapshotStore::of(settings.user());
        let last_failure = entry.and_then(|entry| entry.recent_failures().pop());
        Self { state, last_failure, cached_bytes: store.size(), folder: store.folder }
    }

    pub fn rows(&self) -> Vec<String> {
        let state = match self.state {
            SnapshotState::Off => "turned off, so every VM boots cold",
            SnapshotState::Ready => "ready, so the next VM starts from it",
            SnapshotState::Absent => "not made yet; 'vmtool setup' or the next start does that",
            SnapshotState::Failed => "it keeps failing, so VMs boot cold for a day; 'vmtool setup' tries again",
        };
        let mut rows = vec![state.to_owned()];
        rows.extend(self.last_failure.iter().map(|reason| format!("last failure: {reason}")));
        if self.cached_bytes > 0 {
            rows.push(format!(
                "all snapshots take {} in {}",
                text::mebibytes(self.cached_bytes),
                self.folder.display()
            ));
        }
        rows
    }
}
