//! What the user has asked of the guard, and what it answers.

use std::path::{Path, PathBuf};

use ignore::gitignore::{Gitignore, GitignoreBuilder};
use serde::{Deserialize, Serialize};

use super::key::Key;

/// Additions to the built-in rules, and exceptions from them. Patterns are written as in `.gitignore`, and hold from
/// the top of each share.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rules {
    /// More that cannot be created or changed.
    pub deny_write: Vec<String>,
    /// What the built-in rules against writing leave alone.
    pub allow_write: Vec<String>,
    /// More that counts as a secret.
    pub deny_read: Vec<String>,
    /// What the built-in rules take for no secret.
    pub allow_read: Vec<String>,
    /// More keys that a git config may have, with `*` for a subsection or a last part.
    pub allow_git_config: Vec<String>,
    /// Absolute paths of what the host runs or obeys on the sandbox's behalf.
    pub host_files: Vec<PathBuf>,
    /// Relative values of `core.hooksPath` that hold in every repository.
    pub hooks_paths: Vec<PathBuf>,
    /// What `~` stands for in a git config.
    pub home: PathBuf,
    /// The guest's own name for the workspace, which its git writes into pointer files.
    pub guest_workspace: Option<PathBuf>,
}

/// Why the guard refused.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Rule {
    /// An agent or an editor runs what the file says.
    AgentFile,
    /// It is one of [`Rules::host_files`].
    HostFile,
    /// [`Rules::deny_write`] matches.
    DenyWrite,
    /// A file that Pi loads would become a symlink.
    InstructionLink,
    /// Git would run it.
    GitHook,
    /// A git config would get a setting that is not on the allowlist.
    GitConfig,
    /// Git would be led out of the shares.
    GitPointer,
    /// A worktree that the guest cannot see would lose its records.
    GitWorktree,
    /// It is a secret by the built-in rules.
    Secret,
    /// [`Rules::deny_read`] matches.
    DenyRead,
    /// A path that is hidden from the guest would be made or uncovered.
    Private,
    /// The guard could not see what it has to judge.
    Uninspectable,
}

impl Rule {
    /// Whether an approval lifts it.
    pub fn can_be_approved(self) -> bool {
        !self.is_about_secrets() && self != Self::Private
    }

    /// Whether it keeps something from being read, too.
    pub fn is_about_secrets(self) -> bool {
        matches!(self, Self::Secret | Self::DenyRead)
    }
}

/// One refusal. Its texts come from the guest.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Denial {
    /// The rule.
    pub rule: Rule,
    /// The host path that it guards.
    pub path: String,
    /// The setting or the target at fault.
    pub detail: Option<String>,
}

/// A rule that an edit would break, unless the user has lifted it there.
pub(super) struct Breach {
    pub rule: Rule,
    pub path: PathBuf,
    pub detail: Option<String>,
}

impl Rule {
    pub(super) fn at(self, path: &Path) -> Breach {
        Breach { rule: self, path: path.to_owned(), detail: None }
    }
}

/// Says what is wrong with a pattern, if anything is.
pub fn check_pattern(pattern: &str) -> Result<(), String> {
    if pattern.trim().is_empty()
        || pattern.starts_with(['!', '#', '~'])
        || pattern.starts_with("./")
        || pattern.contains("../")
    {
        return Err("it cannot be empty, start with !, #, ~ or ./, or hold ../".to_owned());
    }
    GitignoreBuilder::new("").add_line(None, pattern).map(drop).map_err(|error| error.to_string())
}

pub(super) struct Patterns {
    matcher: Gitignore,
    roots: Vec<Key>,
}

impl Patterns {
    pub fn new(patterns: impl IntoIterator<Item = impl AsRef<str>>, roots: &[Key]) -> Result<Self, ignore::Error> {
        let mut builder = GitignoreBuilder::new("");
        for pattern in patterns {
            builder.add_line(None, &Key::of(pattern.as_ref()).as_path().to_string_lossy())?;
        }
        Ok(Self { matcher: builder.build()?, roots: roots.to_vec() })
    }

    fn relative<'a>(&'a self, path: &'a Key) -> impl Iterator<Item = &'a Path> {
        let roots = if self.matcher.is_empty() { &[][..] } else { &self.roots };
        roots.iter().filter_map(|root| root.rest_of(path)).filter(|rest| !rest.as_os_str().is_empty())
    }

    /// Whether `path` or a folder above it matches.
    pub fn cover(&self, path: &Key) -> bool {
        self.relative(path).any(|rest| self.matcher.matched_path_or_any_parents(rest, true).is_ignore())
    }

    /// Whether the file itself matches.
    pub fn name(&self, path: &Key) -> bool {
        self.relative(path).any(|rest| self.matcher.matched(rest, false).is_ignore())
    }
}
