//! Attributes the guard's denials to the calls that met them.
//!
//! The file server cannot tell which call a request belongs to. So a denial goes to each call that was running at the time
//! and whose result it could explain.

use std::collections::{BTreeSet, VecDeque};
use std::path::Path;

use vmtool_share_fs::Denial;

const MAX_KEPT: usize = 256;

/// Which denials could explain the result of a call.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum DenialScope {
    /// For a command: all, including those of background jobs that no call has reported yet.
    Command,
    /// For a file tool that failed: all since it began.
    FailedTool,
    /// For a write or an edit that succeeded: the changes that were held since it began. It can make one through a
    /// symlink.
    Write,
    /// For a search that succeeded: the secret files that it skipped. They are logged, but the model needs no note.
    Search,
    None,
}

/// The session's recent denials.
#[derive(Default)]
pub struct DenialLog {
    recent: VecDeque<LoggedDenial>,
    next_number: u64,
    /// The denied paths that the user could approve.
    approvable: BTreeSet<String>,
}

struct LoggedDenial {
    number: u64,
    denial: Denial,
    is_reported: bool,
}

impl DenialLog {
    /// The number that the next denial will get. A call notes it when it begins.
    pub fn next_number(&self) -> u64 {
        self.next_number
    }

    pub fn add(&mut self, denials: Vec<Denial>) {
        for denial in denials {
            if !denial.held && denial.rule.can_be_approved() && self.approvable.len() < MAX_KEPT {
                self.approvable.insert(denial.path.clone());
            }
            self.recent.push_back(LoggedDenial { number: self.next_number, denial, is_reported: false });
            self.next_number += 1;
        }
        self.recent.drain(..self.recent.len().saturating_sub(MAX_KEPT));
    }

    /// Returns the denials for a call that began when `first_number` was the next, without duplicates.
    pub fn report(&mut self, first_number: u64, scope: DenialScope) -> Vec<Denial> {
        let mut reported = Vec::new();
        for logged in &mut self.recent {
            let is_during_call = logged.number >= first_number;
            let is_in_scope = match scope {
                DenialScope::Command => is_during_call || !logged.is_reported,
                DenialScope::FailedTool => is_during_call,
                DenialScope::Write => is_during_call && logged.denial.held,
                DenialScope::Search => is_during_call && logged.denial.rule.is_about_secrets(),
                DenialScope::None => false,
            };
            logged.is_reported |= is_in_scope;
            if is_in_scope && !reported.contains(&logged.denial) {
                reported.push(logged.denial.clone());
            }
        }
        reported
    }

    pub fn approvable(&self) -> Vec<String> {
        self.approvable.iter().cloned().collect()
    }

    /// Stops offering `path`, and all below it, for approval.
    pub fn mark_approved(&mut self, path: &Path) {
        self.approvable.retain(|denied| !Path::new(denied).starts_with(path));
    }
}

#[cfg(test)]
mod tests {
    use vmtool_share_fs::Rule;

    use super::*;

    fn secret() -> Denial {
        Denial { rule: Rule::Secret, path: "/w/.env".to_owned(), detail: None, held: false }
    }

    #[test]
    fn a_denial_reaches_its_call_even_if_another_ends_first() {
        let mut log = DenialLog::default();
        let start = log.next_number();
        log.add(vec![secret()]);
        assert_eq!(log.report(start, DenialScope::None), []);
        assert_eq!(log.report(start, DenialScope::FailedTool), [secret()]);
        assert_eq!(log.report(log.next_number(), DenialScope::Command), []);
    }

    #[test]
    fn a_background_jobs_denial_waits_for_the_next_command() {
        let mut log = DenialLog::default();
        log.add(vec![secret()]);
        log.report(0, DenialScope::None);
        assert_eq!(log.report(log.next_number(), DenialScope::Command), [secret()]);
    }
}
