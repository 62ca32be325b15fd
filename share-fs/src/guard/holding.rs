//! Decides which changes an overlay takes instead of the host, and checks those.
//!
//! Such a change cannot reach the host without passing the guard again. So only the rules that go by paths apply to it,
//! and those for the secrets among the host's files.

use std::path::Path;

use super::edit::Edit;
use super::folded_path::FoldedPath;
use super::preview::Preview;
use super::rules::{Denial, Rule, Violation};
use super::{Exceptions, Guard, MAX_DENIALS};
use crate::Result;

/// What a change does to a path of an overlay's view.
#[derive(Clone, Copy)]
pub(crate) struct PathChange<'a> {
    /// The path that the file would have on the host.
    pub path: &'a Path,
    /// Whether the path loses its file.
    pub is_removal: bool,
    /// Whether the change only creates or removes an empty folder.
    pub is_bare_folder: bool,
}

impl Guard {
    /// Implements [`crate::Server::refuse_holding`].
    pub fn refuse_holding(&mut self, path: Option<&Path>) {
        let resolve = |path| FoldedPath::new(Preview::current(&self.disk).resolve(Path::new("/"), path).end);
        self.tool_target = path.map(resolve);
    }

    /// Returns the rules by which the path of `change` is protected, and which the user has not lifted.
    fn path_violations(&mut self, change: PathChange<'_>) -> Vec<Violation> {
        self.scan_shares();
        let protected = self.protected.violation_at(&self.disk, change.path);
        let hook =
            self.repositories.is_hook_at(&self.disk, &self.rules, change.path).then(|| Rule::GitHook.at(change.path));
        // Removing a hook gives git nothing to run. It is held where it can be, since the user's commits may need it.
        let hook = hook.filter(|hook| !change.is_removal || self.can_hold(hook));
        let exceptions = if change.is_bare_folder { Exceptions::ForPathOrBelow } else { Exceptions::ForPath };
        protected.into_iter().chain(hook).filter(|violation| !self.is_lifted(violation, exceptions)).collect()
    }

    fn can_hold(&self, violation: &Violation) -> bool {
        self.rules.hold
            && match violation.rule {
                Rule::AgentFile => true,
                Rule::GitHook => !self.repositories.is_in_git_folder(&violation.path),
                _ => false,
            }
    }

    /// Returns whether `change` has to wait for the user, instead of being made or refused.
    pub fn holds(&mut self, change: PathChange<'_>) -> bool {
        if !self.rules.hold {
            return false;
        }
        let violations = self.path_violations(change);
        !violations.is_empty() && violations.iter().all(|violation| self.can_hold(violation))
    }

    /// Fails with `EACCES` if an overlay may not take `change`.
    ///
    /// `lower` is the host path of the file or folder that the view shows there, if it shows one of the host's.
    pub fn check_overlay_change(&mut self, change: PathChange<'_>, lower: Option<&Path>) -> Result<()> {
        let mut violations = self.path_violations(change);
        let is_tools = self.tool_target.as_ref().is_some_and(|target| FoldedPath::new(change.path).contains(target));
        violations.retain(|violation| is_tools || !self.can_hold(violation));
        if let Some(lower) = lower {
            violations.extend(self.secrets.violations(&self.disk, Edit::Remove(lower), &[]));
        }
        self.refuse_any(violations, Exceptions::Ignored)
    }

    /// Fails with `EACCES` if an overlay may not move the host's folder at `lower`, because it contains a secret.
    pub fn check_overlay_move(&mut self, lower: &Path) -> Result<()> {
        let edit = Edit::Rename { from: lower, to: lower, is_exchange: false };
        let (new_names, unlisted_folder) = self.new_names(edit);
        let mut violations = self.secrets.violations(&self.disk, edit, &new_names);
        violations.extend(unlisted_folder.map(|folder| Rule::Uninspectable.at(&folder)));
        self.refuse_any(violations, Exceptions::Ignored)
    }

    /// Reports among the denials that a change of `path` is held.
    pub fn report_held(&mut self, path: &Path) {
        let is_hook = self.repositories.is_hook_at(&self.disk, &self.rules, path);
        let rule = if is_hook { Rule::GitHook } else { Rule::AgentFile };
        if self.denials.len() < MAX_DENIALS {
            self.denials.push(Denial { held: true, ..rule.at(path).into() });
        }
    }
}
