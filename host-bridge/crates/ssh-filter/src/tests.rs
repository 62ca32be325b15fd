//! Tests of the filter's decisions, with made-up keys.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use ssh_key::certificate::{Builder, CertType};

use crate::fuzzing::*;
use crate::{Action, Filter, Grants, KnownHost, PublicKey, Refusal, message};

const AUTHORITY: u8 = 4;
const NOW: u64 = 1000;

/// Sends `messages` on one connection, and returns the decision about the last.
fn decide_with(grants: &Grants, messages: &[Vec<u8>]) -> Result<Action, Refusal> {
    let mut filter = Filter::default();
    messages.iter().map(|message| filter.decide(grants, message, NOW)).collect::<Vec<_>>().pop().unwrap()
}

fn decide(messages: &[Vec<u8>]) -> Result<Action, Refusal> {
    decide_with(&grants(), messages)
}

fn granted_binding() -> Vec<u8> {
    bind(&key(GRANTED_SERVER), GRANTED_SERVER, SESSION, false)
}

#[test]
fn only_gits_namespace_is_signed_and_only_with_the_signing_key() {
    let expected = Action::SignForGit { hash: "sha512", digest: vec![7; 64] };
    assert_eq!(decide(&[sign(USER_KEY, &sshsig("git"))]), Ok(expected));
    assert_eq!(decide(&[sign(USER_KEY, &sshsig("file"))]), Err(Refusal::Namespace("file".to_owned())));
    assert_eq!(decide(&[sign(OTHER_SERVER, &sshsig("git"))]), Err(Refusal::NotTheSigningKey));
    let without = Grants { signing_key: None, ..grants() };
    assert_eq!(decide_with(&without, &[sign(USER_KEY, &sshsig("git"))]), Err(Refusal::SigningNotGranted));
}

#[test]
fn data_of_any_other_form_is_not_signed() {
    let with_tail = |data: Vec<u8>| [data, vec![0]].concat();
    for data in [Vec::new(), b"text".to_vec(), with_tail(sshsig("git")), with_tail(login(SESSION, "git", None))] {
        assert_eq!(decide(&[sign(USER_KEY, &data)]), Err(Refusal::UnknownData));
    }
}

#[test]
fn a_login_is_signed_in_the_granted_servers_session() {
    for server in [None, Some(GRANTED_SERVER)] {
        let decision = decide(&[granted_binding(), sign(USER_KEY, &login(SESSION, "git", server))]);
        let (key, user) = (key(USER_KEY), "git".to_owned());
        assert_eq!(decision, Ok(Action::SignLogin { key, user, logins: vec![0], binding: granted_binding() }));
    }
}

#[test]
fn a_binding_does_not_serve_another_session_server_or_user() {
    let after_binding = |data: Vec<u8>| decide(&[granted_binding(), sign(USER_KEY, &data)]);
    assert_eq!(after_binding(login(OTHER_SESSION, "git", None)), Err(Refusal::UnboundLogin));
    assert_eq!(after_binding(login(SESSION, "git", Some(OTHER_SERVER))), Err(Refusal::UnboundLogin));
    assert_eq!(after_binding(login(SESSION, "root", None)), Err(Refusal::UserNotGranted("root".to_owned())));
    assert_eq!(decide(&[sign(USER_KEY, &login(SESSION, "git", None))]), Err(Refusal::UnboundLogin));
}

#[test]
fn a_server_must_hold_the_known_key() {
    let claims_the_key = bind(&key(GRANTED_SERVER), OTHER_SERVER, SESSION, false);
    let signs_other_data = bind(&key(GRANTED_SERVER), GRANTED_SERVER, &[1; 65], false);
    for binding in [bind(&key(OTHER_SERVER), OTHER_SERVER, SESSION, false), claims_the_key, signs_other_data] {
        let request = sign(USER_KEY, &login(SESSION, "git", None));
        assert_eq!(decide(&[binding.clone(), request]), Err(Refusal::ServerNotGranted));
        let no_keys = Action::ListKeys { includes_signing_key: false, logins: Vec::new() };
        assert_eq!(decide(&[binding, message::LIST_KEYS.to_vec()]), Ok(no_keys));
    }
}

#[test]
fn a_forwarded_connection_gets_no_signature() {
    let forwarding = bind(&key(GRANTED_SERVER), GRANTED_SERVER, SESSION, true);
    for data in [sshsig("git"), login(SESSION, "git", None)] {
        for first in [forwarding.clone(), granted_binding()] {
            assert_eq!(decide(&[first, granted_binding(), sign(USER_KEY, &data)]), Err(Refusal::Forwarding));
        }
    }
}

#[test]
fn no_other_kind_of_request_is_passed_on() {
    let passed: Vec<_> = (0..=u8::MAX).filter(|kind| decide(&[vec![*kind]]).is_ok()).collect();
    assert_eq!(passed, message::LIST_KEYS);
    assert_eq!(decide(&[vec![19]]), Err(Refusal::KeyChange));
    assert_eq!(decide(&[Vec::new()]), Err(Refusal::Malformed));
}

/// Returns a certificate for the key of [`OTHER_SERVER`].
fn certificate(authority: u8, kind: CertType, principal: &str, valid_before: u64) -> PublicKey {
    let mut builder = Builder::new([0; 16], key_pair(OTHER_SERVER).public, 0, valid_before).unwrap();
    builder.cert_type(kind).unwrap().valid_principal(principal).unwrap();
    PublicKey(builder.sign(&ssh_key::PrivateKey::from(key_pair(authority))).unwrap().to_bytes().unwrap())
}

/// Whether a server that presents `host_key`, and signs with the key of [`OTHER_SERVER`], is accepted as `a.test`.
fn is_accepted(lines: &[(&str, u8)], host_key: &PublicKey) -> bool {
    let line = |(start, seed): &(&str, u8)| format!("{start} {} note\r\n", key(*seed).to_line().unwrap());
    let mut grants = grants();
    grants.logins[0].server = KnownHost::from_matching_lines("a.test", &lines.iter().map(line).collect::<String>());
    decide_with(&grants, &[bind(host_key, OTHER_SERVER, SESSION, false)]).is_ok()
}

#[test]
fn a_certificate_must_be_a_current_one_for_that_host_from_a_known_authority() {
    let trusted = [("@cert-authority *.test", AUTHORITY)];
    assert!(is_accepted(&trusted, &certificate(AUTHORITY, CertType::Host, "a.test", NOW + 1)));
    assert!(!is_accepted(&trusted, &certificate(AUTHORITY, CertType::Host, "a.test", NOW)));
    assert!(!is_accepted(&trusted, &certificate(AUTHORITY, CertType::Host, "b.test", NOW + 1)));
    assert!(!is_accepted(&trusted, &certificate(AUTHORITY, CertType::User, "a.test", NOW + 1)));
    assert!(!is_accepted(&trusted, &certificate(USER_KEY, CertType::Host, "a.test", NOW + 1)));
}

#[test]
fn a_revoked_key_proves_nothing() {
    assert!(is_accepted(&[("a.test", OTHER_SERVER)], &key(OTHER_SERVER)));
    assert!(!is_accepted(&[("a.test", OTHER_SERVER), ("@revoked *", OTHER_SERVER)], &key(OTHER_SERVER)));
    let certified = certificate(AUTHORITY, CertType::Host, "a.test", NOW + 1);
    assert!(!is_accepted(&[("@cert-authority *", AUTHORITY), ("@revoked *", AUTHORITY)], &certified));
}

#[test]
fn the_guests_lines_name_no_other_host() {
    let key = key(GRANTED_SERVER).to_line().unwrap();
    let lines = format!("# Host a.test found: line 1\nb.test,a.test {key} note\n@cert-authority *.test {key}\n");
    let expected = format!("a.test {key}\n@cert-authority a.test {key}\n");
    assert_eq!(KnownHost::from_matching_lines("a.test", &lines).to_lines(), expected);
}

proptest! {
    #![proptest_config(Config { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn damaged_requests_get_no_other_signature(input in prop::collection::vec(any::<u8>(), 0..24)) {
        agent_requests(&input);
    }
}
