//! Builds the guest's global git config: the user's identity, and the filters that decide what a commit holds.

use std::collections::BTreeSet;

use super::git_settings::GitSettings;

/// The keys that are copied from the user's config. None of them can hold a secret or run a program.
const COPIED_KEYS: [&str; 6] =
    ["user.name", "user.email", "init.defaultbranch", "lfs.fetchinclude", "lfs.fetchexclude", "lfs.skipdownloaderrors"];
const FILTER_COMMANDS: [&str; 3] = ["clean", "smudge", "process"];
/// A filter whose command holds one of these is not copied, since one that encrypts may have its password there.
const SECRET_MARKERS: [&str; 6] = [" -k ", "pass", "key", "secret", "token", "://"];

/// Returns the text of the guest's config.
pub fn for_guest(git: &GitSettings, as_root: bool) -> String {
    let mut settings: Vec<_> =
        COPIED_KEYS.into_iter().filter_map(|key| Some((key.to_owned(), git.get(key)?))).collect();
    let filters: BTreeSet<_> =
        git.keys().filter_map(|key| Some(key.strip_prefix("filter.")?.rsplit_once('.')?.0)).collect();
    settings.extend(filters.into_iter().flat_map(|name| filter_settings(git, name)));
    // The guest cannot tell a worktree that it does not see from one that was deleted.
    settings.push(("gc.worktreePruneExpire".to_owned(), "never"));
    if as_root {
        settings.push(("safe.directory".to_owned(), "*"));
    }
    settings.iter().filter_map(|(key, value)| format_setting(key, value)).collect()
}

/// Returns the guest's settings for the filter `name`. The filter is marked as required, because git would otherwise
/// commit the unfiltered file if the filter's program is missing in the guest.
fn filter_settings<'g>(git: &'g GitSettings, name: &str) -> Vec<(String, &'g str)> {
    let key = |last: &str| format!("filter.{name}.{last}");
    let [clean, smudge, process] =
        FILTER_COMMANDS.map(|last| git.get(&key(last)).filter(|command| !command.is_empty()));
    let commands: Vec<_> = [clean, smudge, process].into_iter().flatten().map(str::to_lowercase).collect();
    if commands.is_empty() {
        return Vec::new();
    }
    let may_hold_secret = commands.iter().any(|command| SECRET_MARKERS.iter().any(|sign| command.contains(sign)));
    let mut settings = Vec::new();
    if !may_hold_secret {
        // A required filter fails in a direction for which it has no command.
        let pass_through = process.is_none().then_some("cat");
        for (last, command) in
            FILTER_COMMANDS.into_iter().zip([clean.or(pass_through), smudge.or(pass_through), process])
        {
            settings.extend(command.map(|command| (key(last), command)));
        }
    }
    settings.push((key("required"), "true"));
    settings
}

/// Formats one setting in git's config syntax, under a section heading of its own.
fn format_setting(key: &str, value: &str) -> Option<String> {
    let quote = |text: &str| format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n"));
    let (section, name) = key.rsplit_once('.')?;
    let heading =
        section.split_once('.').map_or(section.to_owned(), |(section, sub)| format!("{section} {}", quote(sub)));
    Some(format!("[{heading}]\n\t{name} = {}\n", quote(value)))
}
