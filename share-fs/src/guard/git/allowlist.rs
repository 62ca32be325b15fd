//! The git settings that the guest may add, because they cannot make git run a program of its choosing.

use super::config::Setting;

/// The settings that may have any value, as a section and its names. `section.*` stands for any subsection.
#[rustfmt::skip]
const ANY_VALUE: &[(&str, &[&str])] = &[
    ("core", &[
        "repositoryformatversion", "filemode", "bare", "logallrefupdates", "ignorecase", "precomposeunicode", "symlinks",
        "autocrlf", "eol", "safecrlf", "quotepath", "sparsecheckout", "sparsecheckoutcone", "abbrev", "compression",
        "untrackedcache", "preloadindex", "trustctime", "checkstat", "whitespace", "commentchar", "longpaths",
        "splitindex", "commitgraph", "multipackindex", "sharedrepository",
        // This is checked as a pointer instead.
        "worktree",
    ]),
    ("extensions", &["objectformat", "refstorage", "worktreeconfig", "relativeworktrees"]),
    ("user", &["name", "email", "useconfigonly"]),
    ("author", &["name", "email"]),
    ("committer", &["name", "email"]),
    ("remote.*", &["mirror", "tagopt", "prune", "prunetags", "promisor", "skipdefaultupdate", "skipfetchall", "followremotehead", "gh-resolved"]),
    ("branch", &["autosetupmerge", "autosetuprebase", "sort"]),
    ("branch.*", &["rebase", "description", "vscode-merge-base"]),
    ("submodule", &["active", "recurse"]),
    ("submodule.*", &["active", "ignore", "shallow", "fetchrecursesubmodules"]),
    ("init", &["defaultbranch"]),
    ("pull", &["rebase", "ff"]),
    ("push", &["default", "autosetupremote", "followtags"]),
    ("fetch", &["prune", "prunetags"]),
    ("merge", &["ff", "conflictstyle"]),
    ("rebase", &["autostash", "autosquash", "updaterefs"]),
    ("rerere", &["enabled", "autoupdate"]),
    ("diff", &["renames", "algorithm"]),
    ("log", &["date", "decorate"]),
    ("index", &["sparse", "version"]),
    ("gc", &["auto", "autodetach"]),
    ("maintenance", &["auto"]),
    ("receive", &["denycurrentbranch", "denynonfastforwards"]),
    ("lfs", &["repositoryformatversion"]),
    ("advice", &["*"]),
    ("color", &["*"]),
    ("color.*", &["*"]),
];
const URL_SCHEMES: [&str; 5] = ["https", "http", "ssh", "git", "file"];

/// Returns whether the guest may add `setting`.
/// `extra` holds the user's further keys, with `*` for any subsection or name.
pub(super) fn is_allowed(setting: &Setting, extra: &[String]) -> bool {
    let key = String::from_utf8_lossy(&setting.key);
    let value = String::from_utf8_lossy(setting.value.as_deref().unwrap_or(b"true"));
    let Some((section, subsection, name)) = split(&key) else { return false };
    let matches = |pattern: &String| {
        split(pattern).is_some_and(|(pattern_section, pattern_subsection, pattern_name)| {
            pattern_section.eq_ignore_ascii_case(section)
                && (pattern_subsection == subsection || (pattern_subsection == Some("*") && subsection.is_some()))
                && (pattern_name == "*" || pattern_name.eq_ignore_ascii_case(name))
        })
    };
    if extra.iter().any(matches) {
        return true;
    }
    // Git passes subsections to its subcommands as arguments, and uses a remote's name as its URL if it has none.
    if subsection
        .is_some_and(|subsection| !is_safe_argument(subsection) || (section == "remote" && !is_safe_url(subsection)))
    {
        return false;
    }
    let group = if subsection.is_some() { format!("{section}.*") } else { section.to_owned() };
    match (group.as_str(), name) {
        ("remote.*", "url" | "pushurl")
        | ("submodule.*", "url")
        | ("branch.*", "remote" | "pushremote")
        | ("remote", "pushdefault")
        | ("extensions", "partialclone") => is_safe_url(&value),
        ("remote.*", "fetch" | "push" | "partialclonefilter") | ("branch.*", "merge") | ("submodule.*", "branch") => {
            is_safe_argument(&value)
        }
        ("submodule.*", "update") => matches!(&*value, "checkout" | "rebase" | "merge" | "none"),
        ("core", "fsmonitor") | ("commit" | "tag", "gpgsign") => value == "false",
        _ => ANY_VALUE.iter().any(|(known, names)| *known == group && (names.contains(&name) || *names == ["*"])),
    }
}

/// Splits a key into its section, subsection and name.
pub(super) fn split(key: &str) -> Option<(&str, Option<&str>, &str)> {
    let (section, rest) = key.split_once('.')?;
    Some(rest.rsplit_once('.').map_or((section, None, rest), |(subsection, name)| (section, Some(subsection), name)))
}

/// Returns whether no program could take `text` for an option, or for more than one line.
fn is_safe_argument(text: &str) -> bool {
    !text.starts_with('-') && !text.contains(char::is_control)
}

/// Returns whether `text` is a URL that starts no helper program. A remote's name and a local path pass too.
fn is_safe_url(text: &str) -> bool {
    // ssh puts the host and the user into a command line.
    let is_plain_host = |host: &str| {
        host.split(['@', '[']).all(is_safe_argument)
            && host.chars().all(|character| character.is_ascii_alphanumeric() || "._-+@:[]".contains(character))
    };
    if !is_safe_argument(text) {
        return false;
    }
    match text.split_once(':').filter(|(before, _)| !before.contains('/')) {
        None => true,
        Some((scheme, rest)) if rest.starts_with("//") => {
            let host = rest[2..].split('/').next().unwrap_or_default();
            URL_SCHEMES.contains(&scheme) && (scheme.starts_with("http") || is_plain_host(host))
        }
        // This is the scp-like form `host:path`. A second colon would name a remote helper.
        Some((host, path)) => is_plain_host(host) && !host.contains('[') && !path.starts_with([':', '-']),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn passes(line: &str, extra: &[String]) -> bool {
        let (key, value) = line.split_once(" = ").unwrap();
        is_allowed(&Setting { key: key.into(), value: Some(value.into()) }, extra)
    }

    #[test]
    fn remotes_and_tracking_pass() {
        for line in [
            "remote.origin.url = https://user:p%40ss@git.test/a.git",
            "remote.my.fork.pushurl = git@git.test:me/a.git",
            "remote.origin.url = ssh://git@[::1]:2222/a",
            "remote.origin.url = ../other repo:2",
            "remote.origin.fetch = +refs/heads/*:refs/remotes/origin/*",
            "branch.fix/ä.remote = .",
            "submodule.libs/a.update = rebase",
            "color.diff.meta = blue",
        ] {
            assert!(passes(line, &[]), "{line}");
        }
    }

    #[test]
    fn nothing_that_runs_a_program_passes() {
        for line in [
            "core.fsmonitor = ./x",
            "core.hookspath = x",
            "core.sshcommand = x",
            "core.x.bare = x",
            "alias.st = !x",
            "include.path = ../x",
            "filter.lfs.clean = x",
            "credential.helper = x",
            "url.ext::x.insteadof = https://",
            "remote.origin.uploadpack = x",
            "remote.origin.vcs = x",
            "remote.origin.url = ext::sh -c x",
            "remote.origin.url = helper://x",
            "remote.origin.url = ssh://-oProxyCommand=x/a",
            "remote.origin.url = ssh://%2doProxyCommand/a",
            "remote.origin.url = a@`x`:b",
            "remote.origin.url = --upload-pack=x",
            "remote.ext::x.fetch = a",
            "remote.--upload-pack=x.url = a",
            "branch.main.remote = ext::x",
            "submodule.a.update = !x",
            "bare = true",
        ] {
            assert!(!passes(line, &[]), "{line}");
        }
    }

    #[test]
    fn the_user_can_add_keys() {
        let extra = ["alias.*", "filter.*.Clean", "core.hooksPath"].map(String::from);
        assert!(
            ["alias.st = !x", "filter.lfs.clean = x", "core.hookspath = x"].iter().all(|line| passes(line, &extra))
        );
        assert!(!passes("filter.lfs.smudge = x", &extra) && !passes("filter.clean = x", &extra));
    }
}
