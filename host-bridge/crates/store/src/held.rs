//! The changes to guarded files that wait for the user's review: lists them, shows them, and accepts or drops them.
//!
//! They come from the guest, and the host will run them once they are accepted. So an accept takes the digest of what the
//! user was shown, and writes nothing else. Everything here blocks.

use std::collections::HashSet;
use std::io;
use std::path::{Path, PathBuf};

use serde_json::json;
use vmtool_base::text;
use vmtool_share_fs::LocalShare;
use vmtool_share_fs::overlay::{Change, Changes, Overlay};

use crate::held_overlay;
use crate::merge::apply::Applier;
use crate::merge::judge::Judge;
use crate::merge::patch::Patcher;
use crate::merge::plan::Plan;
use crate::merge::records::Records;
use crate::merge::{Destination, Diff, MergeError, MergeReport, Review, shown};

/// Returns the held changes, without those that equal the host's files.
pub fn list(to: &Destination<'_>) -> Result<Review, MergeError> {
    let Some(overlay) = open(to, &[])? else { return Ok(Review::default()) };
    Ok(HeldChanges::plan(&overlay, to, &[])?.map(|held| held.plan.review("")).unwrap_or_default())
}

/// Shows what accepting the held changes at `paths`, or all of them, would do to the host's files.
pub fn diff(to: &Destination<'_>, paths: &[PathBuf]) -> Result<Diff, MergeError> {
    let Some(overlay) = open(to, paths)? else { return Ok(Diff::default()) };
    let _lock = overlay.lock().map_err(|error| unreadable(&overlay, error))?;
    let Some(HeldChanges { plan, mut share, .. }) = HeldChanges::plan(&overlay, to, paths)? else {
        return Ok(Diff::default());
    };
    Ok(Patcher { plan: &plan, share: &mut share, overlay: &overlay, records: None }.collect(plan.review("")))
}

/// Writes the held changes at `paths`, or all of them, to the host. If there is a conflict, nothing is changed.
///
/// `digest` is that of the list or the diff of the same paths that the user has seen.
pub fn accept(to: &Destination<'_>, paths: &[PathBuf], digest: &str) -> Result<MergeReport, MergeError> {
    let nothing = || {
        if digest.is_empty() {
            Ok(MergeReport { done: true, ..MergeReport::default() })
        } else {
            Err(MergeError::Changed)
        }
    };
    let _workspace_lock = to.lock()?;
    let Some(overlay) = open(to, paths)? else { return nothing() };
    let _lock = overlay.lock().map_err(|error| unreadable(&overlay, error))?;
    let Some(HeldChanges { entries, mut plan, mut share }) = HeldChanges::plan(&overlay, to, paths)? else {
        return nothing();
    };
    let review = plan.review("");
    if review.digest != digest {
        return Err(MergeError::Changed);
    }
    if review.has_conflicts() {
        return Ok(MergeReport { review, ..MergeReport::default() });
    }

    let accepted: Vec<_> = review.files.iter().map(|file| &*file.path).collect();
    let call = to.new_call("accept", &text::excerpt(&accepted.join(" ")));
    call.start_journal(&mut share, to.settings.workspace()).map_err(MergeError::Workspace)?;
    let applied = Applier::for_accept(&mut share, &overlay, &call).apply(&mut plan);
    let is_journalled = share.close().recorded_for.is_some();
    let receipt = (!accepted.is_empty()).then(|| call.finish(json!({"paths": accepted}), &plan.denials())).flatten();
    let failed = plan.items.iter().filter(|item| !item.is_settled()).map(|item| &*item.path).collect();
    applied.and_then(|()| discard(&overlay, &entries, &plan, &failed)).map_err(MergeError::Unfinished)?;
    Ok(MergeReport { review: plan.review(""), done: true, call: is_journalled.then(|| call.id()), receipt })
}

/// Forgets the held changes at `paths`, or all of them, and returns what they were.
pub fn drop(to: &Destination<'_>, paths: &[PathBuf]) -> Result<Review, MergeError> {
    let Some(overlay) = open(to, paths)? else { return Ok(Review::default()) };
    let _lock = overlay.lock().map_err(|error| unreadable(&overlay, error))?;
    let Some(HeldChanges { entries, plan, .. }) = HeldChanges::plan(&overlay, to, paths)? else {
        return Ok(Review::default());
    };
    discard(&overlay, &entries, &plan, &HashSet::new()).map_err(MergeError::Unfinished)?;
    Ok(plan.review(""))
}

fn unreadable(overlay: &Overlay, error: io::Error) -> MergeError {
    MergeError::Overlay(overlay.spec().folder.clone(), error)
}

/// Returns `None` to say that nothing is held, unless `paths` name something.
fn nothing_held<T>(paths: &[PathBuf]) -> Result<Option<T>, MergeError> {
    paths.iter().find(|path| path.file_name().is_some()).map_or(Ok(None), |path| Err(MergeError::NoChange(shown(path))))
}

/// Opens the workspace's overlay, if it has one.
fn open(to: &Destination<'_>, paths: &[PathBuf]) -> Result<Option<Overlay>, MergeError> {
    let spec = held_overlay(to.settings.user(), to.settings.workspace());
    if !spec.folder.exists() {
        return nothing_held(paths);
    }
    Overlay::open(to.settings.workspace(), &spec).map(Some).map_err(|error| MergeError::Overlay(spec.folder, error))
}

/// The plan to accept some held changes.
struct HeldChanges {
    /// All entries of the overlay, sorted by path.
    entries: Vec<Change>,
    plan: Plan,
    share: LocalShare,
}

impl HeldChanges {
    /// Returns `None` if the overlay is empty, which saves the guard's scan of the workspace.
    fn plan(overlay: &Overlay, to: &Destination<'_>, paths: &[PathBuf]) -> Result<Option<Self>, MergeError> {
        let mut entries = overlay.changes().map_err(|error| unreadable(overlay, error))?.entries;
        if entries.is_empty() {
            return nothing_held(paths);
        }
        // The file server holds a folder's rename file by file. A move would bring files that no diff has shown.
        for entry in &mut entries {
            entry.host_path = Some(entry.path.clone());
        }
        let changes = Changes { entries: entries.clone(), ..Changes::default() };
        let mut share = to.open(to.settings.workspace())?;
        let judge = Judge { overlay, records: &Records::default(), past: None, combined_bytes: 0 };
        let plan = Plan::new(changes, paths, judge, &mut share, None)?;
        Ok(Some(Self { entries, plan, share }))
    }
}

/// Discards the entries that `plan` has selected, except for the `failed` ones, and the folders that only led to them.
fn discard(overlay: &Overlay, entries: &[Change], plan: &Plan, failed: &HashSet<&Path>) -> io::Result<()> {
    let is_over = |entry: &&Change| {
        let is_way = entry.base.is_none() && plan.selection.leads_through(&entry.path);
        (is_way || plan.selection.has(&entry.path)) && !failed.contains(&*entry.path)
    };
    let staying: HashSet<_> =
        entries.iter().filter(|entry| !is_over(entry)).flat_map(|entry| entry.path.ancestors()).collect();
    let mut last: Option<&Path> = None;
    for Change { path, .. } in entries.iter().filter(|entry| !staying.contains(&*entry.path)) {
        // Discarding a folder takes all below it.
        if last.is_none_or(|last| !path.starts_with(last)) {
            overlay.discard(path)?;
            last = Some(path);
        }
    }
    Ok(())
}
