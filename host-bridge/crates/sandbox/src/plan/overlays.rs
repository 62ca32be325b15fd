//! Gives the shares their overlays: a fork's, or the one that takes held changes.

use vmtool_settings::Settings;
use vmtool_share_fs::overlay::Overlay;
use vmtool_store::fork::{Fork, ForkError, ForkStore};
use vmtool_store::{create_held_overlay, held_overlay};

use super::{SharePlan, WORKSPACE_SHARE};

/// Opens the fork that the settings name, if they name one, and creates it on first use.
pub fn open_fork(settings: &Settings) -> Result<Option<Fork>, ForkError> {
    let store = ForkStore::of(settings.user(), settings.workspace());
    settings.fork().map(|name| store.open_or_create(name)).transpose()
}

impl SharePlan {
    /// Puts the overlays in place, which a VM needs and a description of it does not. Returns the fork, if there is one.
    pub fn attach_overlays(&mut self, settings: &Settings) -> Result<Option<Fork>, ForkError> {
        let fork = open_fork(settings)?;
        match &fork {
            Some(fork) => self.attach_fork(fork),
            None => self.attach_held_changes(settings),
        }
        Ok(fork)
    }

    fn attach_fork(&mut self, fork: &Fork) {
        self.shares[WORKSPACE_SHARE].overlay = Some(fork.overlay());
        if let Some(number) = self.git_share {
            let share = &mut self.shares[number];
            share.overlay = fork.git_overlay().filter(|(folder, _)| *folder == share.path).map(|(_, spec)| spec);
            // There is none only if the repository has moved since the plan was made.
            share.writable &= share.overlay.is_some();
        }
    }

    /// A VM that holds nothing itself still sees what earlier ones have held.
    fn attach_held_changes(&mut self, settings: &Settings) {
        let (user, workspace) = (settings.user(), settings.workspace());
        let share = &mut self.shares[WORKSPACE_SHARE];
        let can_hold = share.writable && self.holds;
        if !can_hold && !held_overlay(user, workspace).folder.exists() {
            return;
        }
        // It is opened once here, because a damaged one would keep the VMM from starting.
        match create_held_overlay(user, workspace).and_then(|spec| Overlay::open(workspace, &spec).map(|_| spec)) {
            Ok(spec) => share.overlay = Some(spec),
            Err(error) => {
                self.holds = false;
                self.notices.push(format!(
                    "changes to guarded files are refused instead of held, because {} cannot be used: {error}; make room there or remove it, or set XDG_STATE_HOME",
                    held_overlay(user, workspace).folder.display()
                ));
            }
        }
    }
}
