//! Gives a merge the workspace with the rules and the hidden paths that a VM has.

use std::path::Path;

use vmtool_settings::Settings;
use vmtool_share_fs::Rules;
use vmtool_store::merge::Destination;
use vmtool_vmm::control::ShareSpec;

use crate::plan::SharePlan;

/// Returns the workspace as the destination of a fork's changes, or of held ones. It blocks.
///
/// The user asks for those changes, so it can be written even if a VM may only read it.
pub fn destination(settings: &Settings) -> Destination<'_> {
    let mut plan = SharePlan::new(settings);
    plan.shares[0].writable = true;
    let rules = Rules { hold: settings.guard().holds_changes(), ..plan.guard_rules(settings) };
    let hidden = plan.hidden;
    let share_of = move |folder: &Path| {
        let hidden = hidden.iter().filter(|path| path.starts_with(folder)).cloned().collect();
        let shown = vec![folder.to_owned()];
        ShareSpec { path: folder.to_owned(), writable: true, shown, hidden, ..ShareSpec::default() }.to_share()
    };
    Destination { settings, rules, share_of: Box::new(share_of), new_session_id: super::new_id }
}
