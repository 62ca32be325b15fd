//! What the user's git config asks to have signed, and how.

use super::git_settings::GitSettings;

const SWITCHES: [&str; 2] = ["commit.gpgsign", "tag.gpgsign"];

/// What the user's git would sign in the workspace.
#[derive(Clone, Default)]
pub struct GitSigning {
    pub signs_commits: bool,
    pub signs_tags: bool,
    /// Whether it signs with an ssh key, and not with GPG or X.509.
    pub uses_ssh: bool,
    /// The settings by which the repository's own config turns signing on. The guest's git reads that file too.
    pub repository_switches: Vec<&'static str>,
}

impl GitSigning {
    pub fn of(git: &GitSettings) -> Self {
        let [signs_commits, signs_tags] = SWITCHES.map(|key| git.is_signing_on(key));
        let is_on_in_repository =
            |key: &&str| git.is_signing_on(key) && git.repository_signing.iter().any(|(known, _)| known == key);
        Self {
            signs_commits,
            signs_tags,
            uses_ssh: git.signing("gpg.format") == Some("ssh"),
            repository_switches: SWITCHES.into_iter().filter(is_on_in_repository).collect(),
        }
    }
}
