//! The guest's global git config: the user's identity, and the filters that decide what a commit holds.

use std::collections::BTreeSet;

use super::git_settings::GitSettings;

/// None of these can hold a secret or run a program.
const COPIED_KEYS: [&str; 6] =
    ["user.name", "user.email", "init.defaultbranch", "lfs.fetchinclude", "lfs.fetchexclude", "lfs.skipdownloaderrors"];
const FILTER_COMMANDS: [&str; 3] = ["clean", "smudge", "process"];
/// A filter that encrypts may have its password on its command line.
const SIGNS_OF_A_SECRET: [&str; 6] = [" -k ", "pass", "key", "secret", "token", "://"];

pub fn for_guest(git: &GitSettings, as_root: bool) -> String {
    let mut settings: Vec<_> =
        COPIED_KEYS.into_iter().filter_map(|key| Some((key.to_owned(), git.get(key)?))).collect();
    let filters: BTreeSet<_> =
        git.keys().filter_map(|key| Some(key.strip_prefix("filter.")?.rsplit_once('.')?.0)).collect();
    settings.extend(filters.into_iter().flat_map(|name| filter_settings(git, name)));
    // The guest cannot tell a worktree that it does not see from one that was deleted.
    settings.push(("gc.worktreePruneExpire".to_owned(), "never"));
    settings.extend(as_root.then(|| ("safe.directory".to_owned(), "*")));
    settings.iter().filter_map(|(key, value)| entry(key, value)).collect()
}

/// Each filter is made required. Otherwise git would commit the raw file if the filter's program is missing in the guest.
fn filter_settings<'g>(git: &'g GitSettings, name: &str) -> Vec<(String, &'g str)> {
    let key = |last: &str| format!("filter.{name}.{last}");
    let [clean, smudge, process] =
        FILTER_COMMANDS.map(|last| git.get(&key(last)).filter(|command| !command.is_empty()));
    let commands: Vec<_> = [clean, smudge, process].into_iter().flatten().map(str::to_lowercase).collect();
    if commands.is_empty() {
        return Vec::new();
    }
    let is_private = commands.iter().any(|command| SIGNS_OF_A_SECRET.iter().any(|sign| command.contains(sign)));
    // A required filter fails in a direction for which it has no command.
    let unchanged = process.is_none().then_some("cat");
    let shared = FILTER_COMMANDS.into_iter().zip([clean.or(unchanged), smudge.or(unchanged), process]);
    let shared = shared.filter_map(|(last, command)| Some((key(last), command.filter(|_| !is_private)?)));
    shared.chain([(key("required"), "true")]).collect()
}

fn entry(key: &str, value: &str) -> Option<String> {
    let quote = |text: &str| format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n"));
    let (section, name) = key.rsplit_once('.')?;
    let heading =
        section.split_once('.').map_or(section.to_owned(), |(section, sub)| format!("{section} {}", quote(sub)));
    Some(format!("[{heading}]\n\t{name} = {}\n", quote(value)))
}
