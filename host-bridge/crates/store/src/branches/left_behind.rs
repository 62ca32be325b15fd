//! Describes what a fork's repository has gained besides branches. A merge does not bring it along.

use std::collections::BTreeSet;
use std::io;
use std::path::Path;

use vmtool_base::text;

use super::folder::Folder;
use super::refs::RefState;
use super::repositories::ForkedRepository;

const STASH: &str = "refs/stash";
const TAGS: &str = "refs/tags";
const MAX_NAMES: usize = 5;

/// Returns the commits of all stashes. Only the newest is found in a reftable.
fn stashes(folder: &Folder<'_>, state: &RefState) -> io::Result<BTreeSet<String>> {
    let Some(newest) = state.refs.get(Path::new(STASH)) else { return Ok(BTreeSet::new()) };
    let log = folder.lines(Path::new("logs").join(STASH))?;
    Ok(log.iter().filter_map(|line| line.split(' ').nth(1)).chain([&**newest]).map(str::to_owned).collect())
}

/// Returns a phrase for the new stashes, and one for the new tags, if there are any.
pub fn describe(repository: &ForkedRepository<'_>, [fork, snapshot, host]: [&RefState; 3]) -> io::Result<Vec<String>> {
    let mut phrases = Vec::new();
    match stashes(&repository.fork, fork)?.difference(&stashes(&repository.snapshot, snapshot)?).count() {
        0 => {}
        1 => phrases.push("1 stash stays in the fork".to_owned()),
        count => phrases.push(format!("{count} stashes stay in the fork")),
    }
    let is_new = |(name, id): &(&Path, &String)| {
        [snapshot, host].iter().all(|state| state.refs.get(&Path::new(TAGS).join(name)) != Some(id))
    };
    let tags: Vec<_> =
        fork.below(TAGS).filter(is_new).map(|(name, _)| text::excerpt(&name.to_string_lossy())).collect();
    match &tags[..] {
        [] => {}
        [tag] => phrases.push(format!("the tag {tag} stays in the fork")),
        _ if tags.len() <= MAX_NAMES => phrases.push(format!("the tags {} stay in the fork", tags.join(", "))),
        _ => phrases.push(format!("{} tags stay in the fork, such as {}", tags.len(), tags[..MAX_NAMES].join(", "))),
    }
    Ok(phrases)
}
