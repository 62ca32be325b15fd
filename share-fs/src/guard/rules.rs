//! The user's settings for the guard, and the guard's refusals.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use ignore::gitignore::{Gitignore, GitignoreBuilder};
use serde::{Deserialize, Serialize};

use super::folded_path::FoldedPath;

/// The user's additions to the built-in rules, and exceptions from them.
///
/// Patterns are written as in `.gitignore`, relative to the top of each share.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rules {
    /// Patterns of further files that cannot be created or changed.
    pub deny_write: Vec<String>,
    /// Patterns of files that the built-in rules against writing do not apply to.
    pub allow_write: Vec<String>,
    /// Patterns of further files that count as secrets.
    pub deny_read: Vec<String>,
    /// Patterns of files that the built-in rules do not count as secrets.
    pub allow_read: Vec<String>,
    /// Patterns of dotenv files that the guest reads with harmless values.
    pub mask: Vec<String>,
    /// The values that masked files give to these keys, which are network secrets.
    pub placeholders: BTreeMap<String, String>,
    /// Further keys that a git config may have. `*` stands for any subsection or any name.
    pub allow_git_config: Vec<String>,
    /// The absolute paths of files that the host runs or obeys on the sandbox's behalf.
    pub host_files: Vec<PathBuf>,
    /// Relative values of `core.hooksPath` that apply to every repository.
    pub hooks_paths: Vec<PathBuf>,
    /// What `~` stands for in a git config.
    pub home: PathBuf,
    /// The workspace's path in the guest, which the guest's git writes into pointer files.
    pub guest_workspace: Option<PathBuf>,
    /// Whether a share's overlay takes the changes to agent files and to hooks in a working tree, which are otherwise
    /// refused.
    pub hold: bool,
}

/// How the user has opened a secret to the guest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum SecretAccess {
    /// As if [`Rules::mask`] matched it.
    Masked,
    /// As if [`Rules::allow_read`] matched it.
    Real,
}

/// The rule by which the guard refused something. The serialised names appear in JSON output and audit logs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Rule {
    /// An agent or an editor runs what the file says. See [`AGENT_FILES`](crate::AGENT_FILES).
    AgentFile,
    /// It is one of [`Rules::host_files`].
    HostFile,
    /// [`Rules::deny_write`] matches.
    DenyWrite,
    /// A file that Pi loads would become a symlink.
    InstructionLink,
    /// Git would run the file as a hook.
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
    /// The guest was shown a secret's committed version instead of the file. No request has failed.
    Uncommitted,
    /// The guest was shown a secret's masked copy instead of the file. No request has failed.
    Masked,
    /// A path that is hidden from the guest would be made or uncovered.
    Private,
    /// The guard could not inspect something that it has to check.
    Uninspectable,
}

impl Rule {
    /// Returns whether the user's approval can lift this rule.
    pub fn can_be_approved(self) -> bool {
        !self.is_about_secrets() && !matches!(self, Self::Private | Self::Uncommitted | Self::Masked)
    }

    /// Returns whether this rule refuses reading as well as writing.
    pub fn is_about_secrets(self) -> bool {
        matches!(self, Self::Secret | Self::DenyRead)
    }
}

/// One refusal by the guard. Its texts come from the guest, and are untrusted.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Denial {
    /// The rule that refused.
    pub rule: Rule,
    /// The host path that the rule protects.
    pub path: String,
    /// The git setting or the link's target that caused the refusal, if one did.
    pub detail: Option<String>,
    /// Whether the change has succeeded in the guest, and is held until the user accepts it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub held: bool,
}

/// A rule that an edit would break at a path. It becomes a [`Denial`] unless the user has lifted it there.
pub(super) struct Violation {
    pub rule: Rule,
    pub path: PathBuf,
    pub detail: Option<String>,
}

impl From<Violation> for Denial {
    fn from(Violation { rule, path, detail }: Violation) -> Self {
        /// The most bytes in each of a denial's texts.
        const MAX_TEXT: usize = 1024;
        let shorten = |text: &str| text[..text.floor_char_boundary(MAX_TEXT)].to_owned();
        Self { rule, path: shorten(&path.to_string_lossy()), detail: detail.as_deref().map(shorten), held: false }
    }
}

impl Rule {
    /// Returns a violation of this rule at `path`.
    pub(super) fn at(self, path: &Path) -> Violation {
        Violation { rule: self, path: path.to_owned(), detail: None }
    }
}

/// Checks a pattern for [`Rules`]. The error says what is wrong with it.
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

/// A set of `.gitignore` patterns that match without regard to case, from the top of each of several shares.
pub(super) struct Patterns {
    matcher: Gitignore,
    roots: Vec<FoldedPath>,
}

impl Patterns {
    pub fn new(
        patterns: impl IntoIterator<Item = impl AsRef<str>>,
        roots: &[FoldedPath],
    ) -> Result<Self, ignore::Error> {
        let mut builder = GitignoreBuilder::new("");
        for pattern in patterns {
            builder.add_line(None, &FoldedPath::new(pattern.as_ref()).as_path().to_string_lossy())?;
        }
        Ok(Self { matcher: builder.build()?, roots: roots.to_vec() })
    }

    /// Returns `path` relative to each share that it lies below.
    fn relative<'a>(&'a self, path: &'a FoldedPath) -> impl Iterator<Item = &'a Path> {
        let roots = if self.matcher.is_empty() { &[][..] } else { &self.roots };
        roots.iter().filter_map(|root| root.strip_from(path)).filter(|rest| !rest.as_os_str().is_empty())
    }

    /// Returns whether `path` or a folder above it matches.
    pub fn matches_path_or_parent(&self, path: &FoldedPath) -> bool {
        self.relative(path).any(|rest| self.matcher.matched_path_or_any_parents(rest, true).is_ignore())
    }

    /// Returns whether the file at `path` itself matches.
    pub fn matches_file(&self, path: &FoldedPath) -> bool {
        self.relative(path).any(|rest| self.matcher.matched(rest, false).is_ignore())
    }
}
