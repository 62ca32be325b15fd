//! Plans a merge: judges each selected change, and then settles what depends on several paths. It changes nothing.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::{Component, Path, PathBuf};

use vmtool_base::stored;
use vmtool_share_fs::overlay::{Changes, Move};
use vmtool_share_fs::{Denial, LocalShare};

use super::counterparts;
use super::error::MergeError;
use super::item::{Action, Item, describe_denial};
use super::judge::Judge;
use super::moves::Moves;
use super::report::{FileEntry, Outcome, Review, shown};
use super::selection::Selection;
use super::version::Version;
use crate::ignored::IgnoreRules;

/// The most denials that are logged with a call.
const MAX_DENIALS: usize = 64;

/// What becomes of a group of moves.
#[derive(Clone)]
pub struct Verdict {
    pub outcome: Outcome,
    pub reason: Option<String>,
}

/// All that a merge is going to do. Carrying it out updates the outcomes.
pub struct Plan {
    /// The changes, sorted by path.
    pub items: Vec<Item>,
    pub moves: Moves,
    pub selection: Selection,
    /// The selected groups of moves.
    pub groups: HashMap<usize, Verdict>,
    /// The files that have no net change, each with its inode number in the overlay. A new file may be a link to one.
    pub unchanged: Vec<(u64, PathBuf, Version)>,
    /// The ignored paths that are left out whole, and whether each is a folder.
    ignored: BTreeSet<(PathBuf, bool)>,
}

fn is_plain(path: &Path) -> bool {
    path.components().next().is_some() && path.components().all(|part| matches!(part, Component::Normal(_)))
}

fn is_folder(share: &mut LocalShare, path: &Path) -> bool {
    share.info(path).is_ok_and(|info| info.is_some_and(|info| info.is_folder()))
}

impl Plan {
    /// Plans to bring `changes` at `paths`, or all of them, to the workspace `share`. Held changes have no `ignore_rules`,
    /// and the guard is not asked about them.
    pub fn new(
        mut changes: Changes,
        paths: &[PathBuf],
        mut judge: Judge<'_>,
        share: &mut LocalShare,
        mut ignore_rules: Option<IgnoreRules>,
    ) -> Result<Self, MergeError> {
        let is_approved = judge.past.is_none();
        changes.entries.retain(|change| is_plain(&change.path) && change.host_path.as_deref().is_none_or(is_plain));
        changes.moves.retain(|moved| is_plain(&moved.from) && is_plain(&moved.to));
        let (possible, lost): (Vec<_>, Vec<_>) =
            changes.moves.drain(..).partition(|moved| is_folder(share, &moved.from));
        let (moves, lost) = (Moves::new(possible), Moves::new(lost));
        counterparts::skip_lost_moves(&mut changes.entries, &moves, &lost);
        let unfinished = counterparts::unfinished_repositories(judge.records, &moves, judge.overlay);
        changes
            .entries
            .extend(unfinished.map_err(|error| MergeError::Overlay(judge.overlay.spec().folder.clone(), error))?);
        changes.entries = counterparts::pair(changes.entries, &moves, judge.records, judge.overlay, share);
        let selection = Selection::new(paths, &changes, &moves).map_err(|path| MergeError::NoChange(shown(&path)))?;
        let selected =
            (0..moves.list.len()).map(|index| moves.group_of(index)).filter(|group| selection.has_group(*group));
        let groups = selected.map(|group| (group, Verdict { outcome: Outcome::Applied, reason: None })).collect();
        let mut plan =
            Self { items: Vec::new(), moves, selection, groups, unchanged: Vec::new(), ignored: BTreeSet::new() };

        let with_bases = changes.entries.iter().filter(|change| change.base.is_some());
        let former_folders: HashSet<_> = with_bases
            .flat_map(|change| change.host_path.as_deref()?.parent())
            .flat_map(Path::ancestors)
            .map(Path::to_owned)
            .collect();
        for change in changes.entries {
            let merged = change.host_path.as_ref().and_then(|path| judge.records.get(path)).cloned();
            let mut item = Item::new(change, merged);
            let is_named =
                plan.selection.has(&item.path) || (item.info.is_none() && plan.selection.is_displaced(item.place()));
            let is_way = item.is_folder() && plan.selection.leads_through(&item.path);
            if !is_named && !is_way {
                continue;
            }
            let parent = item.path.parent().filter(|parent| is_plain(parent));
            item.is_in_ignored_folder = ignore_rules.as_mut().zip(parent).is_some_and(|(rules, parent)| {
                !rules.is_tracked(&item.path) && rules.covers(parent, true).unwrap_or(false)
            });
            if !judge.judge(&mut item, share) {
                plan.unchanged
                    .extend(item.info.zip(item.theirs).map(|(info, version)| (info.inode, item.path, version)));
                continue;
            }
            let is_made = matches!(item.action, Action::Write { .. });
            // The overlay has this folder only on the way to other files, and the user has removed it since.
            let is_removed_way = item.base.is_none()
                && item.merged.is_none()
                && item.ours.is_none()
                && item.is_folder()
                && item.host_path.as_ref().is_some_and(|path| former_folders.contains(path));
            if (is_named || is_made || item.outcome == Outcome::Conflict) && !is_removed_way {
                plan.items.push(item);
            }
        }
        if !is_approved {
            plan.ask_guard(share);
        }
        plan.check_places(share);
        if let Some(rules) = &mut ignore_rules {
            plan.leave_out_ignored_conflicts(rules);
        }
        plan.follow_groups();
        Ok(plan)
    }

    /// Whether there is nothing to do or to record.
    pub fn is_empty(&self) -> bool {
        self.items.is_empty() && self.groups.is_empty()
    }

    /// Whether all changes in `folder` are selected, and none is left out.
    pub fn has_all_of(&self, folder: &Path) -> bool {
        self.selection.has(folder) && self.items.iter().all(|item| item.is_settled() || !item.path.starts_with(folder))
    }

    /// Returns the selected moves, each with its group.
    pub fn selected_moves(&self) -> impl Iterator<Item = (usize, &Move)> {
        let with_groups = self.moves.list.iter().enumerate().map(|(index, moved)| (self.moves.group_of(index), moved));
        with_groups.filter(|(group, _)| self.groups.contains_key(group))
    }

    /// Checks that each folder to remove will be empty, and that each new file and each moved folder will have a place.
    fn check_places(&mut self, share: &mut LocalShare) {
        let mut order: Vec<_> = (0..self.items.len()).filter(|index| self.items[*index].removes()).collect();
        order.sort_by(|one, other| self.items[*other].place().cmp(self.items[*one].place()));
        let mut removed = HashSet::new();
        for index in order {
            let item = &mut self.items[index];
            let place = item.place().to_owned();
            let is_gone = |name| {
                let path = place.join(name);
                removed.contains(&path) || self.moves.is_source(&path)
            };
            if !item.ours.as_ref().is_some_and(Version::is_folder)
                || share.names_in(&place).is_ok_and(|names| names.into_iter().all(is_gone))
            {
                removed.insert(place);
            } else if item.action == Action::Remove {
                item.leave(Outcome::Kept, "the folder is not empty");
            } else {
                item.leave(Outcome::Conflict, "a file is to replace this folder, which has files of yours");
            }
        }

        let mut blocked_folders = HashMap::new();
        let mut is_blocked = |path: &Path, share: &mut LocalShare| {
            path.ancestors().skip(1).filter(|folder| is_plain(folder)).any(|folder| {
                *blocked_folders.entry(folder.to_owned()).or_insert_with(|| {
                    let origin = self.moves.origin(folder).filter(|origin| !removed.contains(origin));
                    origin.and_then(|origin| share.info(&origin).ok()?).is_some_and(|info| !info.is_folder())
                })
            })
        };
        const BLOCKED: &str = "you have a file in place of a folder above it";
        for item in self.items.iter_mut().filter(|item| matches!(item.action, Action::Write { .. })) {
            if is_blocked(&item.path, share) {
                item.leave(Outcome::Conflict, BLOCKED);
            }
        }
        for (index, moved) in self.moves.list.iter().enumerate() {
            let verdict = self.groups.get_mut(&self.moves.group_of(index));
            let Some(verdict) = verdict.filter(|verdict| verdict.outcome.arrives()) else { continue };
            let displaced = self.moves.displaced_at(&moved.to).filter(|path| !removed.contains(path));
            if displaced.is_some_and(|path| !matches!(share.info(&path), Ok(None))) {
                let reason = format!("you have files of your own at {}", shown(&moved.to));
                *verdict = Verdict { outcome: Outcome::Conflict, reason: Some(reason) };
            } else if is_blocked(&moved.to, share) {
                *verdict = Verdict { outcome: Outcome::Conflict, reason: Some(BLOCKED.to_owned()) };
            }
        }
    }

    /// Leaves out each ignored folder or file in which the two sides disagree, since half of a build is of no use.
    fn leave_out_ignored_conflicts(&mut self, rules: &mut IgnoreRules) {
        let disagrees = |outcome| matches!(outcome, Outcome::Conflict | Outcome::Kept);
        let items = self.items.iter().filter(|item| disagrees(item.outcome)).map(|item| (&item.path, item.is_folder()));
        let moves = self.selected_moves().filter(|(group, _)| disagrees(self.groups[group].outcome));
        let outermost_ignored = |(path, is_folder): (&PathBuf, bool)| {
            let candidates = path.ancestors().filter(|folder| is_plain(folder) && !rules.is_tracked(path));
            let mut candidates: Vec<_> =
                candidates.map(|folder| (folder.to_owned(), is_folder || folder != path)).collect();
            candidates.reverse();
            candidates.into_iter().find(|(path, is_folder)| rules.covers(path, *is_folder).unwrap_or(false))
        };
        self.ignored = items.chain(moves.map(|(_, moved)| (&moved.to, true))).filter_map(outermost_ignored).collect();

        let left_out = self.selected_moves().filter(|(_, moved)| self.is_ignored(&moved.to));
        for group in left_out.map(|(group, _)| group).collect::<Vec<_>>() {
            self.groups.insert(group, Verdict { outcome: Outcome::Ignored, reason: None });
        }
        let mut items = std::mem::take(&mut self.items);
        for item in items.iter_mut().filter(|item| self.is_ignored(&item.path) && !rules.is_tracked(&item.path)) {
            item.leave(Outcome::Ignored, "");
        }
        self.items = items;
    }

    fn is_ignored(&self, path: &Path) -> bool {
        let is_root =
            |path: &Path| [true, false].iter().any(|is_folder| self.ignored.contains(&(path.to_owned(), *is_folder)));
        !self.ignored.is_empty() && path.ancestors().any(is_root)
    }

    /// Leaves out the changes in and around the folders whose moves are left out.
    pub fn follow_groups(&mut self) {
        for item in self.items.iter_mut().filter(|item| item.is_settled()) {
            let verdict = self.moves.group_around(&item.path).and_then(|group| self.groups.get(&group));
            if verdict.is_some_and(|verdict| matches!(verdict.outcome, Outcome::Refused | Outcome::Ignored)) {
                if item.is_silent() {
                    item.leave(Outcome::Ignored, "");
                } else {
                    item.leave(Outcome::Refused, "it depends on the move of a folder, which is left out");
                }
            }
        }
    }

    /// Marks the changes that the guard is going to hold, and leaves out those that it is going to refuse. A rename
    /// cannot be held.
    fn ask_guard(&mut self, share: &mut LocalShare) {
        for item in self.items.iter_mut().filter(|item| item.action != Action::Leave) {
            let is_removal = item.action == Action::Remove;
            let path = if is_removal { item.place() } else { &item.path };
            let Some(denial) = share.denial_of_change(path, is_removal, item.is_folder()) else { continue };
            if denial.held {
                item.outcome = Outcome::Held;
                item.reason = Some(describe_denial(&denial));
            } else {
                item.leave(Outcome::Refused, describe_denial(&denial));
            }
            item.denial = Some(denial);
        }
        let denial_of = |(group, moved): (usize, &Move)| {
            let at_source = share.denial_of_change(&moved.from, true, false);
            Some((group, at_source.or_else(|| share.denial_of_change(&moved.to, false, false))?))
        };
        for (group, denial) in self.selected_moves().filter_map(denial_of).collect::<Vec<_>>() {
            let reason = format!("{}; rename the folder yourself, and merge again", describe_denial(&denial));
            self.groups.insert(group, Verdict { outcome: Outcome::Refused, reason: Some(reason) });
        }
    }

    /// Returns the first of the guard's denials, for the audit log.
    pub fn denials(&self) -> Vec<Denial> {
        self.items.iter().filter_map(|item| item.denial.clone()).take(MAX_DENIALS).collect()
    }

    /// Describes the items that the user is shown. A folder is left out if what is in it says as much.
    fn listed_items(&self) -> impl Iterator<Item = FileEntry> {
        let is_told = |item: &&Item| !item.is_silent() && item.outcome != Outcome::Ignored;
        let mut parents = HashSet::new();
        for item in self.items.iter().filter(is_told) {
            parents.extend(item.path.ancestors().skip(1).map(|folder| (folder, item.outcome.arrives())));
        }
        let listed = self.items.iter().enumerate().filter(move |(_, item)| {
            let has_only_folders = [&item.ours, &item.theirs].into_iter().flatten().all(Version::is_folder);
            let is_about_mode = matches!(item.action, Action::SetPermissions(_));
            let is_implied = has_only_folders
                && !is_about_mode
                && item.is_folder()
                && parents.contains(&(&*item.path, item.outcome.arrives()));
            is_told(item) && !is_implied
        });
        listed.map(|(index, item)| item.entry(index))
    }

    /// Describes the plan or, once it has been carried out, its result. `salt` goes into the digest.
    pub fn review(&self, salt: &str) -> Review {
        let entry = |path: &Path, change, folder, Verdict { outcome, reason }| FileEntry {
            path: shown(path),
            change,
            from: None,
            folder,
            outcome,
            reason,
            item: None,
        };
        let moves =
            self.selected_moves().filter(|(_, moved)| !self.is_ignored(&moved.to)).map(|(group, moved)| FileEntry {
                from: Some(shown(&moved.from)),
                ..entry(&moved.to, "renamed", true, self.groups[&group].clone())
            });
        let ignored = self.ignored.iter().map(|(path, is_folder)| {
            entry(path, "changed", *is_folder, Verdict { outcome: Outcome::Ignored, reason: None })
        });
        let mut files: Vec<_> = moves.chain(ignored).chain(self.listed_items()).collect();
        files.sort_by(|one, other| Path::new(&one.path).cmp(other.path.as_ref()));
        Review { files, digest: self.digest(salt), ..Review::default() }
    }

    /// Identifies both sides of each change that is not left out as ignored.
    fn digest(&self, salt: &str) -> String {
        let identity = |version: &Option<Version>| {
            version.as_ref().map(|it| (it.mode, it.sha256.clone().ok_or((it.size, it.mtime))))
        };
        let mut digest = stored::sha256_hex(salt.as_bytes());
        let mut add = |line: String| digest = stored::sha256_hex(format!("{digest}{line}").as_bytes());
        for (_, moved) in self.selected_moves().filter(|(_, moved)| !self.is_ignored(&moved.to)) {
            add(format!("{:?}", (&moved.from, &moved.to)));
        }
        for item in self.items.iter().filter(|item| !item.is_silent() && item.outcome != Outcome::Ignored) {
            // A large file has no hash, and unlike its modification time its change time cannot be set back.
            let is_large = item.theirs.as_ref().is_some_and(Version::is_large);
            let stamp = item.info.filter(|_| is_large).map(|info| (info.ctime, info.inode));
            add(format!("{:?}", (&item.path, stamp, [&item.base, &item.ours, &item.theirs].map(identity))));
        }
        digest
    }
}
