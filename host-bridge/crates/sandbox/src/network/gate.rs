//! What is allowed right now: the rules, and what the user has said when asked. It does no I/O.

use std::collections::{BTreeMap, BTreeSet};

use tokio_util::sync::CancellationToken;
use vmtool_egress::rules::{Host, Leave, Policy, Rule, Target, is_public};
use vmtool_protocol::session::Scope;

use super::refusal::Cause;

/// More dialogs than this would only train the user to say yes.
const MAX_OPEN_QUESTIONS: usize = 8;

pub struct Gate {
    /// With the rules of `once` at its end.
    pub policy: Policy,
    once: Vec<Rule>,
    declined: BTreeSet<Target>,
    /// Not asked about again before the commands now running have ended.
    dismissed: BTreeSet<Target>,
    /// Each with the signal that it has been answered.
    questions: BTreeMap<Target, CancellationToken>,
}

pub enum Verdict {
    Allow(Leave),
    Refuse(Cause),
    /// Judge again after the signal. If the question is new, the user has yet to be asked.
    Wait {
        answered: CancellationToken,
        is_new: bool,
    },
}

impl Gate {
    pub fn new(policy: Policy) -> Self {
        Self {
            policy,
            once: Vec::new(),
            declined: BTreeSet::new(),
            dismissed: BTreeSet::new(),
            questions: BTreeMap::new(),
        }
    }

    /// Why no connection to this name could come about, if so.
    pub fn objection_to_name(&self, name: &Host, has_user: bool) -> Option<Cause> {
        if self.policy.has_rule_for(name) || self.policy.maps(name) {
            None
        } else if self.declined.iter().any(|target| target.host == *name) {
            Some(Cause::Declined)
        } else {
            (!has_user).then_some(Cause::NotAllowed)
        }
    }

    pub fn judge(&mut self, target: &Target, has_user: bool) -> Verdict {
        if let Some(leave) = self.policy.leave_for(target) {
            return Verdict::Allow(leave);
        }
        Verdict::Refuse(match target.host {
            // One keypress should not open the metadata service.
            Host::Address(address) if !is_public(address) => Cause::NotPublic(address),
            _ if self.declined.contains(target) => Cause::Declined,
            _ if self.dismissed.contains(target) => Cause::Unanswered,
            _ if self.questions.contains_key(target) || (has_user && self.questions.len() < MAX_OPEN_QUESTIONS) => {
                let is_new = !self.questions.contains_key(target);
                return Verdict::Wait { answered: self.questions.entry(target.clone()).or_default().clone(), is_new };
            }
            _ => Cause::NotAllowed,
        })
    }

    pub fn open_questions(&self) -> impl Iterator<Item = &Target> {
        self.questions.keys()
    }

    /// Takes the user's word, whether they were asked or not.
    pub fn settle(&mut self, rule: &Rule, scope: Scope) {
        let asked: Vec<_> = self.questions.extract_if(.., |target, _| rule.pattern.matches(target)).collect();
        let targets = asked.iter().map(|(target, _)| target.clone());
        match scope {
            Scope::No => self.declined.extend(targets),
            Scope::Dismissed => self.dismissed.extend(targets),
            Scope::Once => {
                self.policy.rules.push(rule.clone());
                self.once.push(rule.clone());
            }
            Scope::Session | Scope::Project => {
                self.policy.rules.insert(self.policy.rules.len() - self.once.len(), rule.clone())
            }
        }
        asked.iter().for_each(|(_, answered)| answered.cancel());
    }

    pub fn all_commands_have_ended(&mut self) {
        self.policy.rules.truncate(self.policy.rules.len() - self.once.len());
        self.once.clear();
        self.dismissed.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(gate: &mut Gate, target: &str) -> String {
        match gate.judge(&target.parse().unwrap(), true) {
            Verdict::Allow(_) => "allow".to_owned(),
            Verdict::Refuse(cause) => format!("{cause:?}"),
            Verdict::Wait { is_new, .. } => if is_new { "ask" } else { "wait" }.to_owned(),
        }
    }

    #[test]
    fn each_answer_lasts_as_long_as_it_says() {
        let mut gate = Gate::new(Policy::default());
        let cases = [
            ("a.test:1", Scope::Once, "allow", "ask"),
            ("b.test:1", Scope::Session, "allow", "allow"),
            ("c.test:1", Scope::No, "Declined", "Declined"),
            ("d.test:1", Scope::Dismissed, "Unanswered", "ask"),
        ];
        for (target, scope, now, _) in cases {
            assert_eq!([verdict(&mut gate, target), verdict(&mut gate, target)], ["ask", "wait"]);
            gate.settle(&target.parse().unwrap(), scope);
            assert_eq!(verdict(&mut gate, target), now);
        }
        gate.all_commands_have_ended();
        cases.into_iter().for_each(|(target, _, _, later)| assert_eq!(verdict(&mut gate, target), later));
    }

    #[test]
    fn nobody_is_asked_about_an_inner_address_or_a_flood() {
        let mut gate = Gate::new(Policy::default());
        assert_eq!(verdict(&mut gate, "169.254.169.254:80"), "NotPublic(169.254.169.254)");
        let asked = (1..99).filter(|port| verdict(&mut gate, &format!("a.test:{port}")) == "ask").count();
        assert_eq!(asked, MAX_OPEN_QUESTIONS);
        let unattended = Gate::new(Policy::default()).judge(&"a.test:1".parse().unwrap(), false);
        assert!(matches!(unattended, Verdict::Refuse(Cause::NotAllowed)));
    }
}
