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
    ("remote.*", &["mirror", "tagopt", "prune", "prunetags", "promisor", "skipdefaultupdate", "skipfetchall", "followremotehead"]),
    // These tell gh, glab and VS Code which repository on the forge a remote stands for.
    ("remote.*", &["gh-resolved", "glab-resolved", "glab-resolved-base", "glab-resolved-head", "github-pr-remote"]),
    ("branch", &["autosetupmerge", "autosetuprebase", "sort"]),
    ("branch.*", &["rebase", "description", "vscode-merge-base"]),
    // VS Code's extensions note a branch's pull request, issues and times of use here.
    ("branch.*", &["github-pr-owner-number", "gk-associated-issues", "gk-last-accessed", "gk-last-modified"]),
    ("submodule", &["active", "recurse"]),
    ("submodule.*", &["active", "ignore", "shallow", "fetchrecursesubmodules"]),
    ("init", &["defaultbranch"]),
    ("pull", &["rebase", "ff"]),
    ("push", &["default", "autosetupremote", "followtags"]),
    ("fetch", &["prune", "prunetags", "parallel", "writecommitgraph", "showforcedupdates", "negotiationalgorithm"]),
    ("merge", &["ff", "conflictstyle", "autostash", "log", "renames", "renamelimit"]),
    ("rebase", &["autostash", "autosquash", "updaterefs"]),
    ("rerere", &["enabled", "autoupdate"]),
    ("diff", &["renames", "renamelimit", "algorithm", "colormoved", "indentheuristic", "mnemonicprefix"]),
    ("log", &["date", "decorate", "excludedecoration", "follow"]),
    ("commit", &["verbose"]),
    ("status", &["short", "branch", "aheadbehind", "showstash"]),
    ("tag", &["sort"]),
    ("worktree", &["guessremote", "userelativepaths"]),
    ("feature", &["manyfiles"]),
    ("pack", &["threads", "windowmemory", "usebitmaps", "usesparse"]),
    ("http", &["postbuffer", "version", "lowspeedlimit", "lowspeedtime"]),
    ("index", &["sparse", "version", "threads", "skiphash"]),
    ("gc", &["auto", "autodetach", "writecommitgraph"]),
    ("maintenance", &["auto", "autodetach", "strategy"]),
    ("maintenance.*", &["enabled", "schedule", "auto"]),
    ("receive", &["denycurrentbranch", "denynonfastforwards"]),
    ("lfs", &["repositoryformatversion", "locksverify", "concurrenttransfers", "fetchinclude", "fetchexclude"]),
    ("lfs.*", &["access", "locksverify"]),
    ("advice", &["*"]),
    ("color", &["*"]),
    ("color.*", &["*"]),
];
/// The settings in which tools keep the names of branches, or words such as a strategy. Those tools put the values and
/// the subsections into commands, some through a shell, so both must be plain names.
#[rustfmt::skip]
const PLAIN_NAMES: &[(&str, &[&str])] = &[
    ("branch.*", &[
        "gh-merge-base", "github-pr-base-branch", "gk-merge-base", "gk-merge-target", "gk-merge-target-user",
        "gk-target-base",
        // StGit's keys, whose subsection is `BRANCH.stgit`.
        "stackformatversion", "parentbranch",
    ]),
    ("git-town", &[
        "main-branch", "perennial-branches", "new-branch-type", "unknown-branch-type", "share-new-branches", "offline",
        "ship-strategy", "ship-delete-tracking-branch", "sync-feature-strategy", "sync-perennial-strategy",
        "sync-prototype-strategy", "sync-tags", "sync-upstream",
    ]),
    ("git-town-branch.*", &["parent", "branchtype"]),
    ("gitflow.*", &[
        "master", "develop", "base", "feature", "bugfix", "release", "hotfix", "support", "versiontag",
    ]),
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
    let is_in = |table: &[(&str, &[&str])]| {
        table.iter().any(|(known, names)| *known == group && (names.contains(&name) || *names == ["*"]))
    };
    match (group.as_str(), name) {
        ("remote.*", "url" | "pushurl")
        | ("submodule.*", "url")
        | ("branch.*", "remote" | "pushremote")
        | ("remote", "pushdefault")
        | ("checkout", "defaultremote")
        | ("extensions", "partialclone") => is_safe_url(&value),
        ("remote.*", "fetch" | "push" | "partialclonefilter") | ("branch.*", "merge") | ("submodule.*", "branch") => {
            is_safe_argument(&value)
        }
        ("submodule.*", "update") => matches!(&*value, "checkout" | "rebase" | "merge" | "none"),
        ("core", "fsmonitor") | ("commit" | "tag" | "push", "gpgsign") => value == "false",
        // Git only reads revisions from this file. It is limited to the name that forges know.
        ("blame", "ignorerevsfile") => value == ".git-blame-ignore-revs",
        _ if is_in(PLAIN_NAMES) => is_plain_names(&value) && subsection.is_none_or(is_plain_names),
        _ => is_in(ANY_VALUE),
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

/// Returns whether `text` holds only words that are neither options nor special to a shell.
fn is_plain_names(text: &str) -> bool {
    let is_plain = |character: char| character.is_alphanumeric() || "._-/+@#".contains(character);
    text.split(' ').all(|word| is_safe_argument(word) && word.chars().all(is_plain))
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
    fn what_everyday_tools_write_passes() {
        for line in [
            "maintenance.strategy = incremental",
            "maintenance.prefetch.enabled = false",
            "log.excludedecoration = refs/prefetch/",
            "lfs.https://git.test/a.git/info/lfs.access = basic",
            "lfs.https://git.test/a.git/info/lfs.locksverify = false",
            "branch.fix/ä.gh-merge-base = release/1.2",
            "branch.fix.github-pr-owner-number = me#a#12",
            "branch.fix.github-pr-base-branch = me#a#main",
            "branch.fix.stgit.stackformatversion = 5",
            "remote.origin.gh-resolved = base",
            "remote.origin.glab-resolved = base",
            "git-town.perennial-branches = qa staging",
            "git-town-branch.fix/a.parent = main",
            "gitflow.prefix.versiontag = ",
            "gitflow.branch.feature/a.base = develop",
            "blame.ignorerevsfile = .git-blame-ignore-revs",
        ] {
            assert!(passes(line, &[]), "{line}");
        }
    }

    #[test]
    fn the_keys_of_those_tools_that_could_run_a_program_do_not_pass() {
        for line in [
            "maintenance.repo = ../x",
            "lfs.customtransfer.x.path = ./x",
            "lfs.standalonetransferagent = x",
            "lfs.https://git.test/.standalonetransferagent = x",
            "lfs.extension.x.clean = ./x",
            "branch.fix.gh-merge-base = --upload-pack=x",
            "git-town.browser = ./x",
            "git-town.perennial-branches = qa --exec",
            "git-town-branch.fix.parent = $(x)",
            "gitflow.path.hooks = x",
            "gitflow.branch.`x`.base = develop",
            "checkout.defaultremote = ext::x",
            "blame.ignorerevsfile = ~/.netrc",
            "push.gpgsign = true",
        ] {
            assert!(!passes(line, &[]), "{line}");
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
