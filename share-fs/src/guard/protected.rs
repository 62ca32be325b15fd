//! Protects the files that the host runs or obeys, and whatever their symlinks lead to.
//!
//! The guest cannot create, change or remove them.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use rustix::fs::FileType;

use super::disk::GuardDisk;
use super::edit::{Edit, NewName};
use super::folded_path::FoldedPath;
use super::preview::{Preview, Resolution};
use super::rules::{Patterns, Rule, Rules, Violation};
use crate::host::Identity;

/// The files and folders that agents and editors run or obey. They are protected at the top of each writable share.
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
/// Files that may be edited but must not become symlinks.
/// Pi sends them to the model, and follows a symlink to anywhere on the host.
const INSTRUCTION_FILES: [&str; 5] = ["AGENTS.md", "AGENTS.MD", "AGENTS.override.md", "CLAUDE.md", "CLAUDE.MD"];
/// How many levels and names of a protected folder are searched for links that lead out of it.
/// It may contain whole checkouts.
const LINK_DEPTH: usize = 4;
const LINK_SEARCH: usize = 2000;

/// The rules against writing, other than those for git.
pub(super) struct Protected {
    /// The user's `deny-write` patterns.
    denied: Patterns,
    /// The protected paths, each as a base folder, a path from there, and the rule that protects it.
    starts: Vec<(PathBuf, PathBuf, Rule)>,
    /// The literal leading folders of the patterns that have wildcards.
    pattern_stems: Vec<PathBuf>,
    /// A cache, which is filled when it is needed.
    resolved: Option<ResolvedRules>,
}

/// What the rules protect on the disk as it is, with symlinks resolved.
#[derive(Default)]
struct ResolvedRules {
    /// The paths that are protected with everything below them.
    trees: Vec<(FoldedPath, Rule)>,
    /// The paths on the way to those, which must not become symlinks.
    ancestors: BTreeMap<FoldedPath, Rule>,
    /// The protected files by identity, which catches a change through another hard link.
    files: HashMap<Identity, Rule>,
}

impl Protected {
    pub fn new(rules: &Rules, disk: &GuardDisk, roots: &[FoldedPath]) -> Result<Self, ignore::Error> {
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
            resolved: None,
        })
    }

    pub fn invalidate(&mut self) {
        self.resolved = None;
    }

    /// Returns the rule that any change of `path` would break.
    pub fn violation_at(&mut self, disk: &GuardDisk, path: &Path) -> Option<Violation> {
        let resolved = self.resolved.take().unwrap_or_else(|| self.resolve_rules(disk));
        let violation = self.violation_by(&resolved, path);
        self.resolved = Some(resolved);
        violation
    }

    fn violation_by(&self, resolved: &ResolvedRules, path: &Path) -> Option<Violation> {
        let folded = FoldedPath::new(path);
        if self.denied.matches_path_or_parent(&folded) {
            return Some(Rule::DenyWrite.at(path));
        }
        let rules = resolved.trees.iter().filter(|(tree, _)| tree.contains(&folded)).map(|(_, rule)| *rule);
        Some(rules.max()?.at(path))
    }

    /// Returns the rules that `edit` would break.
    pub fn violations(&mut self, disk: &GuardDisk, edit: Edit<'_>, new_names: &[NewName]) -> Vec<Violation> {
        let resolved = self.resolved.take().unwrap_or_else(|| self.resolve_rules(disk));
        let violation_at = |path: &Path| self.violation_by(&resolved, path);
        let as_ancestor = |path: &Path| Some(resolved.ancestors.get(&FoldedPath::new(path))?.at(path));
        let by_identity = |path: &Path, identity| Some(resolved.files.get(&identity)?.at(path));

        let moved = new_names.iter().flat_map(|new_name| new_name.from.as_deref().into_iter().chain([&*new_name.to]));
        let mut violations: Vec<_> = edit.paths().chain(moved).filter_map(violation_at).collect();
        let new_links = new_names.iter().filter(|new_name| new_name.kind == FileType::Symlink);
        violations.extend(new_links.filter_map(|link| as_ancestor(&link.to)));
        if let Some(unreadable) = edit.made_unreadable().and_then(as_ancestor)
            && unreadable.rule != Rule::InstructionLink
        {
            violations.push(Rule::Uninspectable.at(&unreadable.path));
        }
        if let Edit::Modify { path, stat, .. } = edit
            && let Some(violation) = by_identity(path, stat.identity)
            && violation_at(path).is_none()
        {
            violations.push(violation);
        }
        // The cache stays valid unless the edit touches a path on the way to a protected one.
        if edit.paths().all(|path| as_ancestor(path).is_none()) {
            self.resolved = Some(resolved);
        }
        violations
    }

    /// Follows each protected path, and the links inside each protected folder, on the disk.
    fn resolve_rules(&self, disk: &GuardDisk) -> ResolvedRules {
        let now = Preview::current(disk);
        let mut resolved = ResolvedRules::default();
        for root in disk.writable_roots() {
            for name in INSTRUCTION_FILES {
                resolved.add_ancestors(&now.resolve(root, name.as_ref()), Rule::InstructionLink);
            }
            for stem in &self.pattern_stems {
                resolved.add_ancestors(&now.resolve(root, stem), Rule::DenyWrite);
            }
        }
        for (base, path, rule) in &self.starts {
            let resolution = now.resolve(base, path);
            resolved.add_tree(disk, &resolution, *rule);
            if !disk.is_writable(&resolution.end) || resolution.stat.is_none_or(|stat| !stat.identity.is_folder()) {
                continue;
            }
            let depth = resolution.end.iter().count() + LINK_DEPTH;
            let should_enter = |folder: &Path| {
                folder.iter().count() < depth && !FoldedPath::is_named(folder, &["node_modules", "worktrees"])
            };
            disk.walk_bounded(&resolution.end, LINK_SEARCH, should_enter, |found| {
                let (Some(folder), Some(name)) = (found.path.parent(), found.path.file_name()) else { return };
                if found.kind == FileType::Directory {
                    return;
                }
                let inner = now.resolve(folder, name.as_ref());
                // Instruction files stay editable, and a link back to the project's top must not freeze
                // the whole project.
                let is_exempt = FoldedPath::is_named(&inner.end, &["agents.md", "claude.md"])
                    || resolution.end.starts_with(&inner.end);
                if !is_exempt {
                    resolved.add_tree(disk, &inner, *rule);
                }
            });
        }
        resolved
    }
}

impl ResolvedRules {
    /// Keeps each path that `resolution` went through from becoming a symlink.
    fn add_ancestors(&mut self, resolution: &Resolution, rule: Rule) {
        self.ancestors.extend(resolution.visited.iter().map(|path| (FoldedPath::new(path), rule)));
    }

    /// Protects the end of `resolution`, everything below it, and the symlinks that lead there.
    fn add_tree(&mut self, disk: &GuardDisk, resolution: &Resolution, rule: Rule) {
        self.add_ancestors(resolution, rule);
        self.files.extend(resolution.stat.map(|stat| (stat.identity, rule)));
        for path in resolution.links.iter().chain([&resolution.end]).filter(|path| disk.is_writable(path)) {
            let folded = FoldedPath::new(path);
            if !self.trees.iter().any(|(tree, known)| *known >= rule && tree.contains(&folded)) {
                self.trees.push((folded, rule));
            }
        }
    }
}
