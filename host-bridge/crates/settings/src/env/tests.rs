//! Tests of the environment filter as a whole. The made-up tokens are assembled at run time, so that secret scanners do
//! not report them.

use proptest::prelude::*;

use super::*;

fn env(pairs: &[(&str, &str)]) -> BTreeMap<String, String> {
    pairs.iter().map(|&(name, value)| (name.to_owned(), value.to_owned())).collect()
}

fn filter_with(config: &EnvConfig, pairs: &[(&str, &str)]) -> FilteredEnv {
    EnvPolicy::new(config, &[], &env(pairs)).apply(&env(pairs))
}

fn filter(pairs: &[(&str, &str)]) -> FilteredEnv {
    filter_with(&EnvConfig::default(), pairs)
}

fn reason(name: &str, value: &str) -> Option<DropReason> {
    filter(&[(name, value)]).dropped.first().map(|dropped| dropped.reason)
}

fn kept_names(filtered: &FilteredEnv) -> Vec<&str> {
    filtered.kept.keys().map(String::as_str).collect()
}

fn random(length: usize) -> String {
    "aB3dE6".chars().cycle().take(length).collect()
}

#[track_caller]
fn assert_names(names: &str, expected: Option<DropReason>) {
    for name in names.split_whitespace() {
        assert_eq!(reason(name, "x"), expected, "{name}");
    }
}

#[test]
fn a_registry_variable_passes_without_its_login() {
    let url = "https://me:made-up-value@reg.test/a";
    for name in
        ["npm_config_registry", "PIP_EXTRA_INDEX_URL", "UV_DEFAULT_INDEX", "CARGO_REGISTRIES_A_INDEX", "GOPROXY"]
    {
        assert_eq!(filter(&[(name, url), ("COPY", "made-up-value")]).kept, env(&[(name, "https://reg.test/a")]));
    }
    assert_eq!(reason("DATABASE_URL", url), Some(DropReason::UrlPassword));
    assert_eq!(reason("GOPROXY", "https://me:made/up@reg.test"), Some(DropReason::UrlPassword));
}

#[test]
fn secret_names_are_dropped() {
    assert_names(
        "API_KEY api_kEy KEYS MYAPIKEY DEPLOYKEY2 PGPASSWORD MYSQL_PWD SSHPASS GH_TOKEN NPMTOKENS CLIENTSECRET
         npm_config__authToken npm_config__auth myKeyId DB_CREDENTIALS GH_PAT SENTRY_DSN BW_SESSION MONKEY_KEY
         TOKENIZER_TOKEN GIT_CONFIG_KEY_X",
        Some(DropReason::SecretName),
    );
}

#[test]
fn provider_variables_are_dropped() {
    assert_names(
        "ANTHROPIC_WORKSPACE_ID openai_base_url AWS_REGION AZURE_OPENAI_RESOURCE_NAME CLOUDFLARE_GATEWAY_ID
         GCLOUD_PROJECT GOOGLE_CLOUD_LOCATION HF_HOME LLAMA_BASE_URL PI_RADIUS_GATEWAY",
        Some(DropReason::Provider),
    );
}

#[test]
fn host_only_variables_are_dropped() {
    assert_names(
        "SSH_AUTH_SOCK GIT_ASKPASS https_proxy NO_PROXY DISPLAY DBUS_SESSION_BUS_ADDRESS TMUX XDG_CACHE_HOME TMPDIR
         PWD OLDPWD _ VMTOOL_BIN",
        Some(DropReason::HostOnly),
    );
}

#[test]
fn ordinary_names_pass() {
    assert_names(
        "PATH KEYBOARD_LAYOUT GIT_AUTHOR_NAME TOKENIZERS_PARALLELISM MONKEY_PATCH KEYTIMEOUT CACHE_BYPASS GOPROXY
         NVIDIA_VISIBLE_DEVICES GITHUB_SHA PI_SESSION_ID PI_SESSION_FILE PI_PROVIDER PI_MODEL PI_REASONING_LEVEL
         AI_AGENT PI_CODING_AGENT",
        None,
    );
}

#[test]
fn well_known_token_prefixes_are_recognised() {
    for start in ["sk-", "sk-ant-", "ghp_", "github_pat_", "glpat-", "hf_", "AIza", "xoxb-1", "sk_live_", "Bearer "] {
        assert_eq!(reason("NOTE", &format!("use {start}{} here", random(40))), Some(DropReason::Token), "{start}");
    }
}

#[test]
fn other_secrets_are_recognised_by_their_form() {
    for (value, expected) in [
        (["AK", "IA", &"Q7".repeat(8)].concat(), DropReason::Token),
        (["eyJ", &random(12), ".eyJ", &random(12), ".x"].concat(), DropReason::Token),
        (["Server=db;Pass", "word=", &random(8)].concat(), DropReason::Token),
        (["{\"client_sec", "ret\": \"", &random(8)].concat(), DropReason::Token),
        (["-----BEGIN OPENSSH PRIV", "ATE KEY-----\n"].concat(), DropReason::PrivateKey),
        (["postgres://app:", "pw", "@db/app"].concat(), DropReason::UrlPassword),
        (["https://a.example redis://:", "p/w", "@db"].concat(), DropReason::UrlPassword),
    ] {
        assert_eq!(reason("NOTE", &value), Some(expected), "{value}");
    }
}

#[test]
fn ordinary_values_pass() {
    for value in [
        "/home/ada/sk-learn-experiments-with-data/bin:/opt/secret:/usr/bin",
        "http://localhost:4873/@scope/name",
        "http://[::1]:80/@scope",
        "ssh://git@example.com/a:b@c",
        "*passwd=0;38;2:*.token=01:di=01;34",
        "0123456789abcdef0123456789abcdef01234567",
    ] {
        assert_eq!(reason("NOTE", value), None, "{value}");
    }
}

#[test]
fn copies_of_a_secret_are_dropped_in_later_commands() {
    let (key, slashed_key) = (random(24), format!("/{}", "xY7Qz".repeat(8)));
    let url = ["mysql://app:", "tr0ub4dor", "@db"].concat();
    let host = env(&[("A_KEY", &key), ("B_KEY", &slashed_key), ("A_PASSWORD", "hunter2"), ("DB", &url)]);
    let later = env(&[
        ("EXACT", "hunter2"),
        ("PATH", &format!("/bin:/{key}")),
        ("SLASHED", &slashed_key),
        ("OPTIONS", "-ptr0ub4dor"),
        ("OTHER", "hunter2000"),
    ]);
    let filtered = EnvPolicy::new(&EnvConfig::default(), &[], &host).apply(&later);
    assert_eq!(kept_names(&filtered), ["OTHER"]);
    assert!(filtered.dropped.iter().all(|dropped| dropped.reason == DropReason::CopyOfSecret));
}

#[test]
fn an_ordinary_value_under_a_secret_name_does_not_drop_its_copies() {
    let filtered = filter(&[
        ("USE_TOKEN", "1"),
        ("DEBUG", "1"),
        ("SECRET_REGION", "ap-southeast-2"),
        ("REGION", "ap-southeast-2"),
        ("KEY_ENV", "production"),
        ("NODE_ENV", "production"),
        ("KEY_DIR", "/home/ada/tools"),
        ("MANPATH", "/home/ada/tools/man"),
        ("KEY_PROJECT", "project-2024"),
        ("PATH", "/home/ada/tools/bin:/srv/project-2024/bin"),
        ("KEY_LOCALE", "en_US.UTF-8"),
        ("LANG", "en_US.UTF-8"),
        ("OPENAI_MODEL", "some-model-4-5"),
        ("MODEL", "some-model-4-5"),
    ]);
    assert_eq!(kept_names(&filtered), ["DEBUG", "LANG", "MANPATH", "MODEL", "NODE_ENV", "PATH", "REGION"]);
}

#[test]
fn incomplete_git_settings_are_dropped_and_the_rest_renumbered() {
    let filtered = filter(&[
        ("GIT_CONFIG_COUNT", "3"),
        ("GIT_CONFIG_KEY_0", "http.extraHeader"),
        ("GIT_CONFIG_VALUE_0", "X-Custom: abc"),
        ("GIT_CONFIG_KEY_1", &["url.https://ada:", "pw", "@example.com/.insteadOf"].concat()),
        ("GIT_CONFIG_VALUE_1", "https://example.com/"),
        ("GIT_CONFIG_KEY_2", "safe.directory"),
        ("GIT_CONFIG_VALUE_2", "*"),
    ]);
    let expected = [("GIT_CONFIG_COUNT", "1"), ("GIT_CONFIG_KEY_0", "safe.directory"), ("GIT_CONFIG_VALUE_0", "*")];
    assert_eq!(filtered.kept, env(&expected));
    assert_eq!(filtered.dropped.len(), 4);
}

#[test]
fn deny_beats_allow_and_allow_beats_the_built_in_rules() {
    let config =
        EnvConfig { allow: vec!["aws_*".into()], deny: vec!["*_SECRET_*".into(), "CI".into()], ..Default::default() };
    let pairs = [("AWS_REGION", "x"), ("AWS_SECRET_ACCESS_KEY", "x"), ("CI", "x"), ("CITY", "x")];
    assert_eq!(kept_names(&filter_with(&config, &pairs)), ["AWS_REGION", "CITY"]);
}

#[test]
fn an_allowlist_passes_only_the_base_and_what_is_named() {
    let config = EnvConfig { mode: EnvMode::Allowlist, allow: vec!["CI".into()], ..Default::default() };
    let token = format!("ghp_{}", random(36));
    let pairs = [("CI", "1"), ("EDITOR", "vi"), ("LC_ALL", "C"), ("LC_X", &token), ("PATH", "/bin"), ("PI_MODEL", "m")];
    assert_eq!(kept_names(&filter_with(&config, &pairs)), ["CI", "LC_ALL", "PATH", "PI_MODEL"]);
}

#[test]
fn explicit_variables_always_pass_and_flags_beat_the_file() {
    let config =
        EnvConfig { deny: vec!["*_KEY".into()], set: env(&[("A", "file"), ("B", "file")]), ..Default::default() };
    let host = env(&[("MY_KEY", "mine"), ("REAL_KEY", &random(20)), ("COPY", &random(20))]);
    let flags = [("A", Some("flag")), ("MY_KEY", None), ("REAL_KEY", Some("dummy")), ("UNSET", None)]
        .map(|(name, value)| (name.to_owned(), value.map(str::to_owned)));
    let filtered = EnvPolicy::new(&config, &flags, &host).apply(&host);
    assert_eq!(filtered.kept, env(&[("A", "flag"), ("B", "file"), ("MY_KEY", "mine"), ("REAL_KEY", "dummy")]));
    assert_eq!(filtered.dropped, [DroppedVariable { name: "COPY".into(), reason: DropReason::CopyOfSecret }]);
}

#[test]
fn invalid_variables_are_dropped_even_if_allowed() {
    let config = EnvConfig { allow: vec!["*".into()], ..Default::default() };
    let filtered = filter_with(&config, &[("", "x"), ("A=hidden", "x"), ("B\0", "x"), ("C", "\0")]);
    assert!(filtered.kept.is_empty());
    assert_eq!(serde_json::to_string(&filtered.dropped[1]).unwrap(), r#"{"name":"A=","reason":"invalid"}"#);
}

proptest! {
    #[test]
    fn a_random_secret_reaches_no_variable(
        secret in "[a-zA-Z0-9]{19,40}[0-9]", name in "[A-Z]{1,8}|PATH", before in "\\PC{0,9}", after in "\\PC{0,9}",
    ) {
        let filtered = filter(&[("MY_TOKEN", &secret), (&name, &format!("{before}{secret}{after}"))]);
        prop_assert!(filtered.kept.is_empty());
    }

    #[test]
    fn wildcards_agree_with_a_regex(pattern in "[ab*]{0,6}", text in "[ab]{0,6}") {
        let regex = regex::Regex::new(&format!("^{}$", pattern.replace('*', ".*")))?;
        prop_assert_eq!(vmtool_base::names::wildcard_matches(&pattern, &text), regex.is_match(&text));
    }
}
