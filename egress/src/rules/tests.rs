//! Tests of the rules. Addresses are checked only through the deciding functions, and never by connecting to them.

use super::*;

fn policy(rules: &[&str], mappings: &[&str]) -> Policy {
    Policy {
        rules: rules.iter().map(|rule| rule.parse().unwrap()).collect(),
        mappings: mappings.iter().map(|mapping| mapping.parse().unwrap()).collect(),
        allows_fake_ip: false,
    }
}

fn name() -> Host {
    Host::Name("inner.test".to_owned())
}

/// Addresses that are not public, including IPv4 ones that are embedded in IPv6.
const NOT_PUBLIC: &str = "0.0.0.0 0.1.2.3 127.0.0.1 127.255.0.9 10.0.0.1 172.16.0.1 172.31.255.255 192.168.1.1 \
    169.254.169.254 169.254.170.2 100.100.100.200 168.63.129.16 192.0.0.192 198.18.0.1 224.0.0.1 255.255.255.255 :: ::1 \
    fe80::1 fc00::1 fd00:ec2::254 fec0::1 ff02::1 ::ffff:127.0.0.1 ::ffff:169.254.169.254 ::ffff:0:10.0.0.1 ::10.0.0.1 \
    64:ff9b::a9fe:a9fe 64:ff9b:1::1 2002:7f00:1:: 2002:c0a8:101::1 2001::1 2001:db8::1";
const PUBLIC: &str = "1.1.1.1 172.15.255.255 172.32.0.0 100.128.0.0 2606:4700::1 ::ffff:8.8.8.8 64:ff9b::808:808";

const PATTERNS: [&str; 3] = ["One.Test.", "*.many.test", "port.test:8443"];
const MATCHING_TARGETS: [&str; 5] =
    ["one.test:22", "ONE.test.:443", "a.many.test:1", "a.b.many.test:1", "port.test:8443"];

fn allows(policy: &Policy, target: &str, method: &str, path: &str) -> bool {
    let Some(Grant { request_filters, .. }) = policy.grant_for(&target.parse().unwrap()) else { return false };
    request_filters.is_empty() || request_filters.iter().any(|filter| filter.matches(method, path))
}

fn allows_address(rules: &[&str], address: &str, port: u16) -> bool {
    policy(rules, &[]).allows_address(&name(), SocketAddr::new(address.parse().unwrap(), port), |_| false)
}

#[test]
fn the_default_policy_allows_nothing() {
    for target in MATCHING_TARGETS {
        assert!(!allows(&Policy::default(), target, "GET", "/"), "{target}");
    }
}

#[test]
fn a_pattern_matches_whole_labels_and_its_port() {
    let policy = policy(&PATTERNS, &[]);
    for target in MATCHING_TARGETS {
        assert!(allows(&policy, target, "GET", "/"), "{target}");
    }
    for target in ["a.one.test:443", "one.test.evil.test:443", "many.test:1", "toomany.test:1", "port.test:443"] {
        assert!(!allows(&policy, target, "GET", "/"), "{target}");
    }
}

#[test]
fn a_name_that_no_pattern_matches_has_no_rule() {
    assert!(!policy(&PATTERNS, &[]).has_rule_for(&"data.evil.test".parse().unwrap()));
}

#[test]
fn an_address_that_is_not_public_needs_a_rule_that_names_it() {
    for address in NOT_PUBLIC.split(' ') {
        assert!(!allows_address(&["*", "*.test", "inner.test"], address, 80), "{address}");
        assert!(allows_address(&[address], address, 80), "{address}");
    }
}

#[test]
fn a_wildcard_allows_public_addresses() {
    for address in PUBLIC.split(' ') {
        assert!(allows_address(&["*"], address, 80), "{address}");
    }
}

#[test]
fn a_rule_for_an_address_allows_its_ipv4_mapped_form() {
    assert!(allows_address(&["10.0.0.1:80"], "::ffff:10.0.0.1", 80));
}

#[test]
fn a_rule_for_an_address_allows_only_its_port() {
    assert!(!allows_address(&["10.0.0.1:80"], "10.0.0.1", 81));
}

#[test]
fn a_wildcard_does_not_allow_this_machines_own_public_address() {
    assert!(!policy(&["*"], &[]).allows_address(&name(), "1.1.1.1:80".parse().unwrap(), |_| true));
}

#[test]
fn fake_ip_opens_its_range_and_no_other_to_names() {
    let policy = Policy { allows_fake_ip: true, ..policy(&["*"], &[]) };
    let allows =
        |address: &str| policy.allows_address(&name(), SocketAddr::new(address.parse().unwrap(), 443), |_| false);
    assert!(["198.18.0.7", "198.19.255.254", "::ffff:198.18.3.4"].into_iter().all(allows));
    assert_eq!(NOT_PUBLIC.split(' ').filter(|address| allows(address)).collect::<Vec<_>>(), ["198.18.0.1"]);
}

#[test]
fn fake_ip_allows_neither_a_literal_address_nor_this_machines_own() {
    let policy = Policy { allows_fake_ip: true, ..policy(&["*"], &[]) };
    let address: SocketAddr = "198.18.0.7:443".parse().unwrap();
    assert!(!policy.allows_address(&Host::Address(address.ip()), address, |_| false));
    assert!(!policy.allows_address(&name(), address, |_| true));
}

#[test]
fn the_most_specific_rules_decide_and_narrow_ones_take_precedence() {
    let rules = ["GET *", "open.test", "reg.test", "GET reg.test", "POST reg.test/audit", "GET *.mapped.test"];
    let policy = policy(&rules, &["db.test:1=127.0.0.1:2", "a.mapped.test:1=[::1]:2"]);
    for (target, method, path, expected) in [
        ("any.test:443", "HEAD", "/", true),
        ("any.test:443", "PUT", "/", false),
        ("open.test:443", "PUT", "/", true),
        ("reg.test:443", "GET", "/@scope%2fname", true),
        ("reg.test:443", "PUT", "/name", false),
        ("reg.test:443", "POST", "/audit/quick", true),
        ("reg.test:443", "POST", "/auditor", false),
        ("db.test:1", "PUT", "/", true),
        ("a.mapped.test:1", "PUT", "/", false),
    ] {
        assert_eq!(allows(&policy, target, method, path), expected, "{method} {target}{path}");
    }
}

#[test]
fn tls_without_a_server_name_needs_a_port_a_mapping_or_the_rule_for_any_host() {
    let allows = |rules: &[&str], mappings: &[&str]| {
        policy(rules, mappings).grant_for(&"db.a.test:6380".parse().unwrap()).unwrap().allows_missing_server_name
    };
    for rule in ["db.a.test:6380", "*.a.test:6380", "*"] {
        assert!(allows(&["db.a.test", rule], &[]), "{rule}");
    }
    assert!(allows(&[], &["db.a.test:6380=127.0.0.1:1"]));
    for rule in ["*.a.test", "db.a.test:443", "other.test:6380", "GET *"] {
        assert!(!allows(&["db.a.test", rule], &[]), "{rule}");
    }
}

#[test]
fn no_encoding_of_a_path_escapes_from_a_prefix() {
    let policy = policy(&["a.test/v1/"], &[]);
    for path in "/v1/../x /v1/.. /v1/%2e%2E/x /v1/.%2e%2fx /v1/..%5cx /v1/..;/x /v1/%252e%252e/x /v1/..%00/x /v2 //v1/"
        .split(' ')
    {
        assert!(!allows(&policy, "a.test:443", "GET", path), "{path}");
    }
}

#[test]
fn dots_and_escapes_within_a_segment_are_allowed() {
    let policy = policy(&["a.test/v1/"], &[]);
    assert!(allows(&policy, "a.test:443", "GET", "/v1/compare/a..b/100%25"));
}

#[test]
fn the_error_for_an_invalid_rule_says_how_to_fix_it() {
    for (text, hint) in [
        ("https://a.test", "leave out the scheme"),
        ("a.test b.test", "one host to a rule"),
        ("get a.test", "in capitals"),
        ("a.*.test", "alone or first"),
        ("*a.test", "alone or first"),
        ("a.test:0", "from 1 to 65535"),
        ("a.test/v1/*", "short prefix"),
        ("10.0.0.0/8", "name each one"),
        ("0x7f000001", "not a host name"),
        ("127.1", "not a host name"),
        ("", "not a host name"),
    ] {
        assert!(text.parse::<Rule>().unwrap_err().contains(hint), "{text}");
    }
}

#[test]
fn the_error_for_an_invalid_mapping_says_what_is_wrong() {
    assert!("localhost:1=127.0.0.1:1".parse::<Mapping>().unwrap_err().contains("the VM itself"));
    assert!("a.test=127.0.0.1:1".parse::<Mapping>().unwrap_err().contains("no port"));
}
