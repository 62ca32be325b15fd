//! Files that the host runs or obeys, which cannot be created, changed or removed. Nor can what their symlinks lead to.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use rustix::fs::FileType;

use super::disk::Disk;
use super::edit::{Arrival, Edit};
use super::key::Key;
use super::outlook::{Outlook, Trace};
use super::rules::{Breach, Patterns, Rule, Rules};
use crate::host::Identity;

/// What is guarded at the top of each writable share.
pub const AGENT_FILES: [&str; 15] = [
    ".vmtool.toml",
    ".pi",
    ".agents",
    ".claude",
    ".codex",
    ".gemini",
    ".opencode",
    "opencode.json",
    ".mcp.json",
    ".cursor/mcp.json",
    ".cursor/hooks.json",
    ".vscode/tasks.json",
    ".vscode/mcp.json",
    ".zed/tasks.json",
    ".envrc",
];
/// Pi sends these to the model, and follows a symlink to anywhere on the host.
const INSTRUCTION_FILES: [&str; 5] = ["AGENTS.md", "AGENTS.MD", "AGENTS.override.md", "CLAUDE.md", "CLAUDE.MD"];
/// How far into a guarded folder we look for links that lead out of it. It may hold whole checkouts.
const LINK_DEPTH: usize = 4;
const LINK_SEARCH: usize = 2000;

pub(super) struct Protected {
    denied: Patterns,
    /// The paths to follow, each from a folder.
    starts: Vec<(PathBuf, PathBuf, Rule)>,
    /// The fixed folders that patterns with wildcards begin with.
    pattern_stems: Vec<PathBuf>,
    places: Option<Places>,
}

/// Where the rules lead on the disk as it is.
#[derive(Default)]
struct Places {
    trees: Vec<(Key, Rule)>,
    /// What leads to them, and so must not become a symlink.
    ways: BTreeMap<Key, Rule>,
    /// For hard links, which no path gives away.
    files: HashMap<Identity, Rule>,
}

impl Protected {
    pub fn new(rules: &Rules, disk: &Disk, roots: &[Key]) -> Result<Self, ignore::Error> {
        let is_wild = |text: &str| text.contains(['*', '?', '[', '{', '\\']);
        let (wild, literal): (Vec<_>, Vec<_>) =
            rules.deny_write.iter().map(|pattern| pattern.trim_matches('/')).partition(|pattern| is_wild(pattern));
        let in_shares = AGENT_FILES.map(|name| (name, Rule::AgentFile)).into_iter();
        let in_shares = in_shares.chain(literal.into_iter().map(|name| (name, Rule::DenyWrite)));
        let starts = disk
            .writable_roots()
            .flat_map(|root| in_shares.clone().map(move |(name, rule)| (root.to_owned(), name.into(), rule)))
            .chain(rules.host_files.iter().map(|path| ("/".into(), path.clone(), Rule::HostFile)));
        Ok(Self {
            denied: Patterns::new(&rules.deny_write, roots)?,
            starts: starts.collect(),
            pattern_stems: wild
                .iter()
                .map(|pattern| pattern.split('/').take_while(|part| !is_wild(part)).collect())
                .collect(),
            places: None,
        })
    }

    pub fn expire(&mut self) {
        self.places = None;
    }

    pub fn breaches(&mut self, disk: &Disk, edit: Edit<'_>, arrivals: &[Arrival]) -> Vec<Breach> {
        let places = self.places.take().unwrap_or_else(|| self.find_places(disk));
        let at = |path: &Path| {
            let key = Key::of(path);
            let in_tree = || places.trees.iter().filter(|(tree, _)| tree.holds(&key)).map(|(_, rule)| *rule).max();
            Some(self.denied.cover(&key).then_some(Rule::DenyWrite).or_else(in_tree)?.at(path))
        };
        let on_the_way = |path: &Path| Some(places.ways.get(&Key::of(path))?.at(path));
        let by_identity = |path: &Path, identity| Some(places.files.get(&identity)?.at(path));

        let moved = arrivals.iter().flat_map(|arrival| arrival.from.as_deref().into_iter().chain([&*arrival.to]));
        let mut breaches: Vec<_> = edit.paths().chain(moved).filter_map(at).collect();
        let new_links = arrivals.iter().filter(|arrival| arrival.kind == FileType::Symlink);
        breaches.extend(new_links.filter_map(|link| on_the_way(&link.to)));
        let concealed = edit.conceals().and_then(on_the_way).filter(|breach| breach.rule != Rule::InstructionLink);
        breaches.extend(concealed.map(|breach| Rule::Uninspectable.at(&breach.path)));
        if let Edit::Modify { path, stat, .. } = edit {
            breaches.extend(by_identity(path, stat.identity).filter(|_| at(path).is_none()));
        }
        // Otherwise nothing that was found has moved.
        if edit.paths().all(|path| on_the_way(path).is_none()) {
            self.places = Some(places);
        }
        breaches
    }

    fn find_places(&self, disk: &Disk) -> Places {
        let (now, mut places) = (Outlook::now(disk), Places::default());
        for root in disk.writable_roots() {
            for name in INSTRUCTION_FILES {
                places.add_way(&now.trace(root, name.as_ref()), Rule::InstructionLink);
            }
            for stem in &self.pattern_stems {
                places.add_way(&now.trace(root, stem), Rule::DenyWrite);
            }
        }
        for (base, path, rule) in &self.starts {
            let trace = now.trace(base, path);
            places.add_tree(disk, &trace, *rule);
            if !disk.is_writable(&trace.end) || trace.entry.is_none_or(|entry| !entry.identity.is_folder()) {
                continue;
            }
            let depth = trace.end.iter().count() + LINK_DEPTH;
            let enters =
                |folder: &Path| folder.iter().count() < depth && !Key::is_named(folder, &["node_modules", "worktrees"]);
            disk.skim(&trace.end, LINK_SEARCH, enters, |found| {
                let (Some(folder), Some(name)) = (found.path.parent(), found.path.file_name()) else { return };
                let inner = (found.kind != FileType::Directory).then(|| now.trace(folder, name.as_ref()));
                // Instructions stay editable, and a link back to the project's top is not meant to freeze it.
                let is_exempt =
                    |end: &Path| Key::is_named(end, &["agents.md", "claude.md"]) || trace.end.starts_with(end);
                if let Some(inner) = inner.filter(|inner| !is_exempt(&inner.end)) {
                    places.add_tree(disk, &inner, *rule);
                }
            });
        }
        places
    }
}

impl Places {
    fn add_way(&mut self, trace: &Trace, rule: Rule) {
        self.ways.extend(trace.steps.iter().map(|step| (Key::of(step), rule)));
    }

    fn add_tree(&mut self, disk: &Disk, trace: &Trace, rule: Rule) {
        self.add_way(trace, rule);
        self.files.extend(trace.entry.map(|entry| (entry.identity, rule)));
        for path in trace.links.iter().chain([&trace.end]).filter(|path| disk.is_writable(path)) {
            let key = Key::of(path);
            if !self.trees.iter().any(|(tree, known)| *known >= rule && tree.holds(&key)) {
                self.trees.push((key, rule));
            }
        }
    }
}
