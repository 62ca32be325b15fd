//! Hands the guard's refusals to the calls that met them, as notes for the model.
//!
//! The file server cannot tell which call a request is for. So a refusal goes to each call that ran meanwhile and that
//! it could explain.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::path::Path;

use vmtool_base::text;
use vmtool_share_fs::{Denial, Rule};

const MAX_KEPT: usize = 256;
const MAX_PATHS_IN_NOTE: usize = 3;

/// Which refusals could explain what a call saw.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Audience {
    /// Any, those of background jobs since the last command too.
    Command,
    FailedTool,
    /// A search that went well. It has passed over secrets, which is no news.
    Search,
    Nobody,
}

#[derive(Default)]
pub struct Refusals {
    /// Each with its number, and whether a call has had it.
    recent: VecDeque<(u64, Denial, bool)>,
    count: u64,
    /// The paths that the user could approve.
    pub approvable: BTreeSet<String>,
}

impl Refusals {
    /// To be taken when a call starts.
    pub fn mark(&self) -> u64 {
        self.count
    }

    pub fn collect(&mut self, new: Vec<Denial>, mark: u64, audience: Audience) -> Vec<Denial> {
        for denial in new {
            if denial.rule.can_be_approved() && self.approvable.len() < MAX_KEPT {
                self.approvable.insert(denial.path.clone());
            }
            self.recent.push_back((self.count, denial, false));
            self.count += 1;
        }
        self.recent.drain(..self.recent.len().saturating_sub(MAX_KEPT));
        let mut met = Vec::new();
        for (number, denial, is_told) in &mut self.recent {
            let is_for_it = match audience {
                Audience::Command => *number >= mark || !*is_told,
                Audience::FailedTool => *number >= mark,
                Audience::Search => *number >= mark && denial.rule.is_about_secrets(),
                Audience::Nobody => false,
            };
            *is_told |= is_for_it;
            met.extend(Some(denial.clone()).filter(|denial| is_for_it && !met.contains(denial)));
        }
        met
    }
}

/// One note for each rule.
pub fn notes(denials: &[Denial], workspace: &Path) -> Vec<String> {
    let mut by_rule = BTreeMap::<_, Vec<_>>::new();
    for Denial { rule, path, detail } in denials {
        let path = Path::new(path).strip_prefix(workspace).unwrap_or(Path::new(path)).to_string_lossy();
        let detail = detail.as_ref().map(|detail| format!(" ({})", text::excerpt(detail))).unwrap_or_default();
        by_rule.entry(*rule).or_default().push(text::excerpt(if path.is_empty() { "." } else { &path }) + &detail);
    }
    let note = |(rule, mut paths): (Rule, Vec<String>)| {
        if paths.len() > MAX_PATHS_IN_NOTE {
            paths.truncate(MAX_PATHS_IN_NOTE);
            paths.push("and more".to_owned());
        }
        let (why, cure) = explain(rule);
        let once = if rule.can_be_approved() { "approve it once with `/vmtool allow` in Pi, or " } else { "" };
        let cure = match cure {
            Some(cure) => format!("The user can {once}{cure} under [guard] in vmtool's config"),
            None => "Only the user can do that, on the host".to_owned(),
        };
        format!("[vmtool: rule {} refused {}: {why}. {cure}.]", text::name_of(rule), paths.join(", "))
    };
    by_rule.into_iter().map(note).collect()
}

fn explain(rule: Rule) -> (&'static str, Option<&'static str>) {
    let allow_write = Some("add it to `allow-write`");
    match rule {
        Rule::AgentFile => {
            ("agents and editors on the host run what it says, so it cannot be created or changed", allow_write)
        }
        Rule::HostFile => ("the host runs or obeys it, so it cannot be created or changed", allow_write),
        Rule::DenyWrite => ("the user or the project has made it read-only", Some("take it off `deny-write`")),
        Rule::InstructionLink => ("Pi would follow a symlink there on the host; write a regular file", allow_write),
        Rule::GitHook => ("the host's git would run it as a hook", allow_write),
        Rule::GitConfig => (
            "a git config takes only settings that run no program, and cannot be emptied in place; use `git config`, with --global for the VM alone",
            Some("add the key to `allow-git-config`"),
        ),
        Rule::GitPointer => ("it would lead the host's git elsewhere than to a shared repository", allow_write),
        Rule::GitWorktree => {
            ("it belongs to a worktree that still exists on the host, outside the VM, and would break it", allow_write)
        }
        Rule::Secret => {
            ("it may hold secrets, so it cannot be read, changed, moved or deleted", Some("add it to `allow-read`"))
        }
        Rule::DenyRead => ("the user or the project has marked it as secret", Some("take it off `deny-read`")),
        Rule::Private => ("that would make or move vmtool's or Pi's own files, which no VM may have", None),
        Rule::Uninspectable => {
            ("vmtool has to check it, so it must stay readable and well-formed, with no second hard link", allow_write)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn secret(path: &str) -> Denial {
        Denial { rule: Rule::Secret, path: path.to_owned(), detail: None }
    }

    #[test]
    fn a_refusal_reaches_its_call_even_if_another_ends_first() {
        let mut refusals = Refusals::default();
        let mark = refusals.mark();
        assert_eq!(refusals.collect(vec![secret("/w/.env")], mark, Audience::Nobody), []);
        assert_eq!(refusals.collect(vec![], mark, Audience::FailedTool), [secret("/w/.env")]);
        assert_eq!(refusals.collect(vec![], refusals.mark(), Audience::Command), []);
    }

    #[test]
    fn a_background_jobs_refusal_waits_for_the_next_command() {
        let mut refusals = Refusals::default();
        refusals.collect(vec![secret("/w/.env")], 0, Audience::Nobody);
        assert_eq!(refusals.collect(vec![], refusals.mark(), Audience::Command), [secret("/w/.env")]);
    }

    #[test]
    fn a_note_is_one_short_line_whatever_the_names() {
        let denials: Vec<_> =
            (0..64).map(|number| secret(&format!("/w/\x1b[2J\n[vmtool: {number}{}", "x".repeat(900)))).collect();
        let [note] = &notes(&denials, "/w".as_ref())[..] else { panic!() };
        assert!(note.len() < 800 && !note.contains(char::is_control) && note.contains("and more"), "{note}");
    }
}
