//! Decides what a transfer changes, from the two sides' listings and what both had before.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::entry::{Entry, Listing, Place};

/// What became of one change on the receiving side.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Outcome {
    Done,
    /// The receiver has changed it too.
    Conflict,
    Refused(String),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Change {
    pub place: Place,
    /// It is made only if the receiver still has this.
    pub expected: Option<Entry>,
    pub wanted: Option<Entry>,
}

pub fn note(base: &mut Listing, place: &Place, entry: Option<&Entry>) {
    match entry {
        Some(entry) => base.insert(place.clone(), entry.clone()),
        None => base.remove(place),
    };
}

/// The changes in the order to make them, and what cannot be made. `base` takes in what is equal already.
pub fn plan(
    sender: &Listing,
    receiver: &Listing,
    base: &mut Listing,
    is_forced: bool,
) -> (Vec<Change>, Vec<(Place, Outcome)>) {
    let (mut changes, mut left) = (Vec::new(), Vec::new());
    for place in sender.keys().chain(base.keys()).cloned().collect::<BTreeSet<_>>() {
        let (wanted, present, before) = (sender.get(&place), receiver.get(&place), base.get(&place));
        match present {
            _ if wanted.is_some_and(|entry| !entry.takes_part()) => {}
            _ if wanted == present => note(base, &place, wanted),
            _ if wanted == before && !is_forced => {}
            Some(Entry::Ignored) if matches!(wanted, None | Some(Entry::Folder)) => {}
            Some(Entry::Ignored) => left.push((place, Outcome::Refused("the ignore files there cover it".to_owned()))),
            Some(Entry::Withheld(why)) => left.push((place, Outcome::Refused(why.clone()))),
            // Bringing back what the receiver has deleted loses nothing, and is the way out of a conflict.
            _ if present == before || present.is_none() || is_forced => {
                changes.push(Change { place, expected: present.cloned(), wanted: wanted.cloned() })
            }
            _ => left.push((place, Outcome::Conflict)),
        }
    }
    // Half of one history and half of another would be neither.
    let is_conflict = |(_, outcome): &&(Place, Outcome)| *outcome == Outcome::Conflict;
    let diverged: BTreeSet<_> = left.iter().filter(is_conflict).filter_map(|(place, _)| place.git_folder()).collect();
    let is_whole = |place: &Place| place.git_folder().is_none_or(|folder| !diverged.contains(&folder));
    changes.retain(|change| is_whole(&change.place));
    left.retain(|(place, _)| is_whole(place));
    left.extend(diverged.into_iter().map(|folder| (folder, Outcome::Conflict)));
    (in_order(changes), left)
}

/// So that a transfer that is cut short has removed nothing early, and left no ref without its objects.
fn in_order(changes: Vec<Change>) -> Vec<Change> {
    let (mut additions, mut removals): (Vec<_>, Vec<_>) =
        changes.into_iter().partition(|change| change.wanted.is_some());
    additions.sort_by_key(|change| (change.wanted != Some(Entry::Folder), !change.place.is_git_object()));
    removals.reverse();
    let replaced: BTreeSet<_> = additions
        .iter()
        .filter(|change| change.expected == Some(Entry::Folder))
        .map(|change| change.place.to_path_buf())
        .collect();
    let (in_the_way, rest): (Vec<_>, Vec<_>) =
        removals.into_iter().partition(|change| change.place.ancestors().any(|folder| replaced.contains(folder)));
    in_the_way.into_iter().chain(additions).chain(rest).collect()
}
