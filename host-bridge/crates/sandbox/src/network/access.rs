//! Decides which hosts the guest may connect to right now, from the rules and the user's answers. It does no I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use tokio_util::sync::CancellationToken;
use vmtool_egress::rules::{Grant, Host, Policy, Rule, Target, is_fake_ip, is_public};
use vmtool_protocol::session::DecisionScope;

use super::refusal::RefusalCause;

/// The most questions that can wait for the user at once. More dialogs would only train them to say yes.
const MAX_OPEN_QUESTIONS: usize = 8;

/// A session's network rules, together with what the user has decided since it began.
pub struct HostAccess {
    /// The rules in force. The last `once_count` of them are those that the user has allowed once.
    pub policy: Policy,
    once_count: usize,
    /// The targets that the user has refused for the rest of the session.
    declined: BTreeSet<Target>,
    /// The targets that are refused, without asking again, until no command is running.
    dismissed: BTreeSet<Target>,
    /// The targets that the user is being asked about, each with a token that is cancelled when they answer.
    questions: BTreeMap<Target, CancellationToken>,
}

/// What to do with a connection.
pub enum Verdict {
    Allow(Grant),
    Refuse(RefusalCause),
    /// Wait until `answered` is cancelled, and then decide again. If the question is new, the caller must ask the user.
    Wait {
        answered: CancellationToken,
        is_new: bool,
    },
}

impl HostAccess {
    pub fn new(policy: Policy) -> Self {
        Self {
            policy,
            once_count: 0,
            declined: BTreeSet::new(),
            dismissed: BTreeSet::new(),
            questions: BTreeMap::new(),
        }
    }

    /// Checks whether a connection to `name` could be allowed on some port, by a rule or by asking the user.
    pub fn check_name(&self, name: &Host, has_user: bool) -> Result<(), RefusalCause> {
        if self.policy.has_rule_for(name) || self.policy.has_mapping_for(name) {
            Ok(())
        } else if self.declined.iter().any(|target| target.host == *name) {
            Err(RefusalCause::Declined)
        } else if has_user {
            Ok(())
        } else {
            Err(RefusalCause::NotAllowed)
        }
    }

    /// Decides about a connection to `target`. If no rule covers it and the client has a user, this opens a question.
    pub fn decide(&mut self, target: &Target, has_user: bool) -> Verdict {
        if let Some(grant) = self.policy.grant_for(target) {
            return Verdict::Allow(grant);
        }
        // The user is never asked about a private address, since one keypress should not open a cloud's metadata service.
        if let Host::Address(address) = target.host
            && !is_public(address)
        {
            return Verdict::Refuse(RefusalCause::NotPublic(address));
        }
        if self.declined.contains(target) {
            return Verdict::Refuse(RefusalCause::Declined);
        }
        if self.dismissed.contains(target) {
            return Verdict::Refuse(RefusalCause::Unanswered);
        }
        let is_new = !self.questions.contains_key(target);
        let can_ask = has_user && self.questions.len() < MAX_OPEN_QUESTIONS;
        if is_new && !can_ask {
            return Verdict::Refuse(RefusalCause::NotAllowed);
        }
        Verdict::Wait { answered: self.questions.entry(target.clone()).or_default().clone(), is_new }
    }

    /// Keeps those of an allowed `host`'s addresses that the rules permit, and fails if that removes them all. `is_own`
    /// tells whether an address is this machine's.
    pub fn permitted_addresses(
        &self,
        host: &Host,
        addresses: Vec<SocketAddr>,
        is_own: impl Fn(IpAddr) -> bool,
    ) -> Result<Vec<SocketAddr>, RefusalCause> {
        let (permitted, refused): (Vec<_>, Vec<_>) =
            addresses.into_iter().partition(|address| self.policy.allows_address(host, *address, &is_own));
        let Some(first) = refused.first().filter(|_| permitted.is_empty()) else { return Ok(permitted) };
        let setting_would_help = !self.policy.allows_fake_ip && matches!(host, Host::Name(_));
        match refused.iter().find(|address| setting_would_help && is_fake_ip(address.ip())) {
            Some(fake) => Err(RefusalCause::FakeIp(fake.ip())),
            None => Err(RefusalCause::NotPublic(first.ip())),
        }
    }

    pub fn open_questions(&self) -> impl Iterator<Item = &Target> {
        self.questions.keys()
    }

    /// Applies the user's decision, whether or not they were asked, and closes the questions that `rule` covers.
    pub fn apply_decision(&mut self, rule: &Rule, scope: DecisionScope) {
        let asked: Vec<_> = self.questions.extract_if(.., |target, _| rule.pattern.matches(target)).collect();
        let targets = asked.iter().map(|(target, _)| target.clone());
        match scope {
            DecisionScope::No => self.declined.extend(targets),
            DecisionScope::Dismissed => self.dismissed.extend(targets),
            DecisionScope::Once => {
                self.policy.rules.push(rule.clone());
                self.once_count += 1;
            }
            DecisionScope::Session | DecisionScope::Project => {
                self.policy.rules.insert(self.policy.rules.len() - self.once_count, rule.clone())
            }
        }
        for (_, answered) in asked {
            answered.cancel();
        }
    }

    /// Forgets the decisions that last only until no command is running.
    pub fn expire_temporary_decisions(&mut self) {
        self.policy.rules.truncate(self.policy.rules.len() - self.once_count);
        self.once_count = 0;
        self.dismissed.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(access: &mut HostAccess, target: &str) -> String {
        match access.decide(&target.parse().unwrap(), true) {
            Verdict::Allow(_) => "allow".to_owned(),
            Verdict::Refuse(cause) => format!("{cause:?}"),
            Verdict::Wait { is_new, .. } => if is_new { "ask" } else { "wait" }.to_owned(),
        }
    }

    #[test]
    fn each_decision_lasts_as_long_as_its_scope() {
        let mut access = HostAccess::new(Policy::default());
        let cases = [
            ("a.test:1", DecisionScope::Once, "allow", "ask"),
            ("b.test:1", DecisionScope::Session, "allow", "allow"),
            ("c.test:1", DecisionScope::No, "Declined", "Declined"),
            ("d.test:1", DecisionScope::Dismissed, "Unanswered", "ask"),
        ];
        for (target, scope, now, _) in cases {
            assert_eq!([verdict(&mut access, target), verdict(&mut access, target)], ["ask", "wait"]);
            access.apply_decision(&target.parse().unwrap(), scope);
            assert_eq!(verdict(&mut access, target), now);
        }
        access.expire_temporary_decisions();
        for (target, _, _, later) in cases {
            assert_eq!(verdict(&mut access, target), later);
        }
    }

    #[test]
    fn the_user_is_not_asked_about_a_private_address() {
        let mut access = HostAccess::new(Policy::default());
        assert_eq!(verdict(&mut access, "169.254.169.254:80"), "NotPublic(169.254.169.254)");
    }

    #[test]
    fn a_name_with_a_fake_address_is_refused_as_such_until_the_user_allows_those() {
        let [fake_v6, fake] = ["[fc00::7]:443", "198.18.0.7:443"].map(|address| address.parse().unwrap());
        let check = |allows_fake_ip, host: &str| {
            let access = HostAccess::new(Policy { allows_fake_ip, ..Policy::default() });
            access.permitted_addresses(&host.parse().unwrap(), vec![fake_v6, fake], |_| false)
        };
        assert_eq!(check(false, "a.test"), Err(RefusalCause::FakeIp(fake.ip())));
        assert_eq!(check(true, "a.test"), Ok(vec![fake]));
        assert!(matches!(check(false, "198.18.0.7"), Err(RefusalCause::NotPublic(_))));
    }

    #[test]
    fn only_a_few_questions_are_open_at_once() {
        let mut access = HostAccess::new(Policy::default());
        let asked = (1..99).filter(|port| verdict(&mut access, &format!("a.test:{port}")) == "ask").count();
        assert_eq!(asked, MAX_OPEN_QUESTIONS);
    }

    #[test]
    fn without_a_user_an_unknown_host_is_refused() {
        let unattended = HostAccess::new(Policy::default()).decide(&"a.test:1".parse().unwrap(), false);
        assert!(matches!(unattended, Verdict::Refuse(RefusalCause::NotAllowed)));
    }
}
