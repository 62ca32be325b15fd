//! Notices the commits and tags that the user's git would have signed, and that the guest's cannot.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::sync::{Arc, LazyLock};

use regex::Regex;
use vmtool_base::task::blocking;
use vmtool_base::untrusted;
use vmtool_base::user::canonical_so_far;
use vmtool_protocol::guest::Environment;
use vmtool_settings::{Settings, git_layout};

use crate::note::Note;
use crate::ssh::SshAccess;
use crate::vm::{ShareView, Vm};

/// How much of what a command has added to the reflog is searched.
const MAX_SEARCHED_BYTES: u64 = 256 << 10;

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("the pattern is a constant")
}

/// Matches the entry of a reflog for a commit that git has made.
static NEW_COMMIT: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r"\t(?:(?:commit|cherry-pick|revert|am)\b|[^:\n]*\((?:pick|reword|squash|fixup|continue|merge)\):|[^\n]*: Merge made)",
    )
});
static MAKES_TAG: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"\bgit\b[^\n;&|]* tag [^\n;&|]*-(?:a|m|F|-annotate|-message)"));
static ASKS_TO_SIGN: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r"\bgit\b[^\n;&|]* (?:(?:commit|merge|rebase)\b[^\n;&|]* (?:-[a-z]*S|--gpg-sign)|tag\b[^\n;&|]* (?:-s|--sign))",
    )
});

/// Turns signing off where the repository's own config turns it on, if the guest's git cannot sign. Its commits then
/// succeed and get a note, as they do if the user's config turns signing on.
pub fn override_repository(ssh: &SshAccess, vm: &Vm, env: &mut Environment) {
    for key in vm.git_signing.repository_switches.iter().filter(|_| ssh.usable_signing().is_none()) {
        let count: usize = env.get("GIT_CONFIG_COUNT").and_then(|count| count.parse().ok()).unwrap_or(0);
        env.insert(format!("GIT_CONFIG_KEY_{count}"), (*key).to_owned());
        env.insert(format!("GIT_CONFIG_VALUE_{count}"), "false".to_owned());
        env.insert("GIT_CONFIG_COUNT".to_owned(), count.saturating_add(1).to_string());
    }
}

/// Watches one command in a VM whose git cannot sign.
pub struct SigningWatch {
    why: String,
    asks_to_sign: bool,
    makes_tag: bool,
    /// The size of the reflog before the command, if the user's git signs commits.
    reflog_size: Option<u64>,
}

impl SigningWatch {
    /// Returns `None` if there is nothing to watch for in `command`.
    pub async fn begin(settings: &Arc<Settings>, ssh: &SshAccess, vm: &Vm, command: &str) -> Option<Self> {
        let wanted = &vm.git_signing;
        let mentions_git = command.contains("git");
        let why = match &ssh.signing {
            _ if !wanted.signs_commits && !mentions_git => return None,
            Some(Ok(_)) => return None,
            Some(Err(why)) => why.clone(),
            None if wanted.uses_ssh => {
                "no key enters the VM. The user can let git sign with --ssh-sign, in a new session".to_owned()
            }
            None => {
                "no key enters the VM, and GPG cannot sign for it. An ssh key can, with `gpg.format = ssh` in git's \
                config and --ssh-sign"
                    .to_owned()
            }
        };
        let mut reflog_size = None;
        if wanted.signs_commits {
            let size = |reflog: Option<File>| reflog.and_then(|file| file.metadata().ok()).map_or(0, |stat| stat.len());
            reflog_size = Some(with_reflog(settings, vm, size).await);
        }
        let makes_tag = wanted.signs_tags && mentions_git && MAKES_TAG.is_match(command);
        Some(Self { why, asks_to_sign: mentions_git && ASKS_TO_SIGN.is_match(command), makes_tag, reflog_size })
    }

    /// Returns the note for the command, which has ended.
    pub async fn end(self, settings: &Arc<Settings>, vm: &Vm, has_failed: bool) -> Option<Note> {
        let Self { why, asks_to_sign, makes_tag, reflog_size } = self;
        if asks_to_sign {
            // If it has succeeded, the guest has a key of its own.
            return has_failed.then_some(Note::CannotSign(why));
        }
        if let Some(size) = reflog_size
            && with_reflog(settings, vm, move |reflog| reflog.is_some_and(|file| has_commit_after(file, size))).await
        {
            return Some(Note::Unsigned { what: "commit", why });
        }
        (makes_tag && !has_failed).then_some(Note::Unsigned { what: "tag", why })
    }
}

/// Runs `work`, on a thread that may block, with the reflog of the workspace's `HEAD` as the guest sees it.
async fn with_reflog<T: Send + 'static>(
    settings: &Arc<Settings>,
    vm: &Vm,
    work: impl FnOnce(Option<File>) -> T + Send + 'static,
) -> T {
    let (settings, fork) = (settings.clone(), vm.fork.clone());
    let open = move || {
        let folder = git_layout::head_folder(settings.workspace(), &canonical_so_far(&settings.user().home))?;
        untrusted::open(&ShareView::of(fork.as_ref()).real_path(&folder.join("logs/HEAD"))?)
    };
    blocking(move || work(open())).await
}

fn has_commit_after(mut reflog: File, offset: u64) -> bool {
    let mut added = Vec::new();
    let read =
        reflog.seek(SeekFrom::Start(offset)).and_then(|_| reflog.take(MAX_SEARCHED_BYTES).read_to_end(&mut added));
    read.is_ok() && NEW_COMMIT.is_match(&String::from_utf8_lossy(&added))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_entries_of_new_commits_count() {
        let counts = |message: &str| NEW_COMMIT.is_match(&format!("0 1 A <a@example.test> 0 +0000\t{message}\n"));
        let made =
            ["commit (amend): a", "revert: a", "pull --rebase (pick): a", "merge b: Merge made by the 'ort' strategy."];
        let moved =
            ["checkout: moving from commit to b", "reset: moving to a", "pull: Fast-forward", "rebase (start): a"];
        assert_eq!((made.map(counts), moved.map(counts)), ([true; 4], [false; 4]));
    }

    #[test]
    fn a_sign_off_or_a_search_is_no_request_for_a_signature() {
        let asks = |command| ASKS_TO_SIGN.is_match(command);
        assert_eq!(["git commit -aS -m a", "git -C a tag -s v1"].map(asks), [true; 2]);
        assert_eq!(["git commit -s -m a", "git log -S a", "git commit -m a; ls -S"].map(asks), [false; 3]);
    }
}
