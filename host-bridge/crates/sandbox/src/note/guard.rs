//! The wording of the notes about what the guard has denied.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use vmtool_base::text;
use vmtool_share_fs::{Denial, Rule};

use super::Note;

const MAX_PATHS_IN_NOTE: usize = 3;

/// Returns one note for each rule that has refused something, and one for all held changes. Paths in the workspace are
/// given relative to it.
pub fn for_denials(denials: &[Denial], workspace: &Path) -> Vec<Note> {
    let mut by_rule = BTreeMap::<_, Vec<_>>::new();
    for Denial { rule, path, detail, .. } in denials.iter().filter(|denial| !denial.held) {
        let detail = detail.as_ref().map(|detail| format!(" ({})", text::excerpt(detail))).unwrap_or_default();
        by_rule.entry(*rule).or_default().push(shown_path(path, workspace) + &detail);
    }
    let refusals = by_rule.into_iter().map(|(rule, paths)| Note::GuardDenied { rule, paths });
    refusals.chain(held_paths(denials, workspace).map(|paths| Note::Held { paths })).collect()
}

/// Names the first few paths of the held changes among `denials`, if there are any. The text is safe to print.
pub fn held_paths(denials: &[Denial], workspace: &Path) -> Option<String> {
    let held = denials.iter().filter(|denial| denial.held);
    let paths: BTreeSet<_> = held.map(|denial| Path::new(&denial.path)).collect();
    // A new folder needs no mention besides the files in it.
    let innermost = paths.iter().filter(|path| !paths.iter().any(|other| other != *path && other.starts_with(path)));
    let shown: Vec<_> = innermost.map(|path| shown_path(path, workspace)).collect();
    (!shown.is_empty()).then(|| list(&shown))
}

fn shown_path(path: impl AsRef<Path>, workspace: &Path) -> String {
    let relative = path.as_ref().strip_prefix(workspace).unwrap_or(path.as_ref()).to_string_lossy();
    text::excerpt(if relative.is_empty() { "." } else { &relative })
}

fn list(paths: &[String]) -> String {
    let more = if paths.len() > MAX_PATHS_IN_NOTE { ", and more" } else { "" };
    paths[..paths.len().min(MAX_PATHS_IN_NOTE)].join(", ") + more
}

pub fn describe(rule: Rule, paths: &[String]) -> String {
    let (why, config_change) = explain(rule);
    let is_stand_in = matches!(rule, Rule::Uncommitted | Rule::Masked);
    let in_pi = match rule {
        _ if rule.can_be_approved() => "approve it once with `/vmtool allow` in Pi, or ",
        _ if is_stand_in || rule == Rule::Secret => "open it with `/vmtool allow PATH` in Pi, or ",
        _ => "",
    };
    let cure = match config_change {
        Some(change) => format!("The user can {in_pi}{change} under [guard] in vmtool's config"),
        None => "Only the user can do that, on the host".to_owned(),
    };
    let verb = if is_stand_in { "applies to" } else { "refused" };
    format!("rule {} {verb} {}: {why}. {cure}.", text::variant_name(rule), list(paths))
}

/// Returns why a rule exists, and the change to the config that lifts it, if there is one.
fn explain(rule: Rule) -> (&'static str, Option<&'static str>) {
    let allow_write = Some("add it to `allow-write`");
    match rule {
        Rule::AgentFile => {
            ("agents and editors on the host run the commands in it, so it cannot be created or changed", allow_write)
        }
        Rule::HostFile => {
            ("the host runs it or reads settings from it, so it cannot be created or changed", allow_write)
        }
        Rule::DenyWrite => ("the user or the project has made it read-only", Some("remove it from `deny-write`")),
        Rule::InstructionLink => ("Pi would follow a symlink there on the host; write a regular file", allow_write),
        Rule::GitHook => ("the host's git would run it as a hook", allow_write),
        Rule::GitConfig => (
            "a git config may hold only settings that run no program, and cannot be emptied in place; use `git config`, with --global for the VM alone",
            Some("add the key to `allow-git-config`"),
        ),
        Rule::GitPointer => {
            ("it would point the host's git at a repository that is not shared with the VM", allow_write)
        }
        Rule::GitWorktree => (
            "it belongs to a worktree that still exists on the host, outside the VM, and changing it would break that worktree",
            allow_write,
        ),
        Rule::Secret => (
            "it may hold secrets, so it cannot be read, changed, moved or deleted",
            Some("add it to `mask` or `allow-read`"),
        ),
        Rule::Uncommitted => (
            "it may hold secrets and has changes that git does not have, so the VM sees git's version, read-only, and no commit made here includes those changes",
            Some("add it to `allow-read`"),
        ),
        Rule::Masked => (
            "the VM sees a read-only copy with the real keys but made-up values",
            Some("move it from `mask` to `allow-read`"),
        ),
        Rule::DenyRead => ("the user or the project has marked it as secret", Some("remove it from `deny-read`")),
        Rule::Private => ("that would create or move vmtool's or Pi's own files, which no VM may have", None),
        Rule::Uninspectable => {
            ("vmtool has to check it, so it must stay readable and well-formed, with no second hard link", allow_write)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_note_is_one_short_line_whatever_the_names() {
        let hostile = |number| format!("/w/\x1b[2J\n[vmtool: {number}{}", "x".repeat(900));
        for held in [false, true] {
            let denials: Vec<_> = (0..64).map(|number| denial(&hostile(number), held)).collect();
            let [note] = &for_denials(&denials, "/w".as_ref())[..] else { panic!() };
            let note = note.to_string();
            assert!(note.len() < 900 && !note.contains(char::is_control) && note.contains("and more"), "{note}");
        }
    }

    #[test]
    fn held_changes_get_a_note_of_their_own_without_the_advice_for_a_refusal() {
        let denials = [denial("/w/.pi", true), denial("/w/.pi/a", true), denial("/w/.envrc", false)];
        let notes: Vec<_> = for_denials(&denials, "/w".as_ref()).iter().map(Note::to_string).collect();
        let [refused, held] = &notes[..] else { panic!("{notes:?}") };
        assert!(refused.starts_with("[vmtool: rule agent-file refused .envrc: "), "{refused}");
        assert!(held.starts_with("[vmtool: held .pi/a: ") && !held.contains("allow"), "{held}");
    }

    fn denial(path: &str, held: bool) -> Denial {
        Denial { rule: Rule::AgentFile, path: path.to_owned(), detail: None, held }
    }
}
