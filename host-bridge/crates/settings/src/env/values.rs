//! Recognises secrets by their form, whatever the variable that holds them is called.

use std::ops::Range;
use std::sync::LazyLock;

use regex::bytes::{Regex, RegexBuilder};

use super::DropReason;

/// Matches the start of a well-known kind of token. Each alternative ends as soon as the match is certain, which keeps
/// the automaton small.
const TOKEN_PREFIXES: &str = r#"(?x)
      sk-(?:ant|proj|or|svcacct|admin)-[\w-]{16} | \bsk-[[:alnum:]]{20}    # Anthropic, OpenAI and their imitators
    | \b(?:gsk_|xai-|csk-|pplx-|hf_|r8_|npm_)[[:alnum:]]{30} | nvapi-[\w-]{30}
    | gh[pousr]_[[:alnum:]]{20} | github_pat_\w{20} | \bgl(?:pat|rt|dt)-[\w-]{20}
    | \b(?:AKIA|ASIA)[A-Z0-9]{16}\b | AIza[\w-]{30} | \bya29\.[\w-]{20} | GOCSPX-
    | \bxox[abeprs]-\d | \bxapp-\d-[A-Z0-9] | hooks\.slack\.com/services/\w | /api/webhooks/\d+/\w
    | \b[sr]k_(?:live|test)_[[:alnum:]]{16} | \bwhsec_\w{16} | \bSG\.[\w-]{20,}\.
    | pypi-AgE | \bdo[opr]_v1_ | dckr_pat_ | \bhvs\.[\w-]{20} | \btskey-[a-z]+-\w
    | \beyJ[\w-]{8,}\.eyJ                                                  # JSON Web Token
    | (?i: authorization"?:\ *"?(?:basic|bearer|token)\ \S | \bbearer\ [\w.+/-]{20} )
    | (?i: password | passwd | ;pwd | secret | token | (?:api|access|account)[_-]?key )
      (?: =["']? | ":\ *" ) [^\s;:&"'$]{6}                                 # in options, a query or JSON
"#;

static TOKEN: LazyLock<Regex> = LazyLock::new(|| ascii_regex(TOKEN_PREFIXES));

/// Matches a token up to its end, or a private key up to its last line.
static WHOLE_SECRET: LazyLock<Regex> = LazyLock::new(|| {
    let keys = r"-----BEGIN[A-Z\ ]*PRIVATE\ KEY(?s:.*?)(?:-----END[A-Z\ ]*-----|\z) | AGE-SECRET-KEY-\w* | PuTTY-User-Key-(?s:.*)";
    ascii_regex(&format!(r#"(?x) (?:{TOKEN_PREFIXES}) [^\s;&"']* | {keys}"#))
});

const PRIVATE_KEY_MARKS: [&str; 4] =
    ["PRIVATE KEY-----", "PRIVATE KEY BLOCK-----", "PuTTY-User-Key-", "AGE-SECRET-KEY-"];

fn ascii_regex(pattern: &str) -> Regex {
    RegexBuilder::new(pattern).unicode(false).build().expect("the pattern is a tested constant")
}

/// Returns the kind of secret that can be recognised in `value`, if any.
pub fn secret_in(value: &str) -> Option<DropReason> {
    if PRIVATE_KEY_MARKS.iter().any(|mark| value.contains(mark)) {
        Some(DropReason::PrivateKey)
    } else if url_passwords(value).next().is_some() {
        Some(DropReason::UrlPassword)
    } else {
        TOKEN.is_match(value.as_bytes()).then_some(DropReason::Token)
    }
}

/// Returns the byte ranges of the secrets that can be recognised in `text`. They are unsorted, and may overlap.
pub(super) fn secret_ranges(text: &str) -> impl Iterator<Item = Range<usize>> {
    let passwords = url_passwords(text).map(|password| {
        let start = password.as_ptr().addr() - text.as_ptr().addr();
        start..start + password.len()
    });
    WHOLE_SECRET.find_iter(text.as_bytes()).map(|found| found.range()).chain(passwords)
}

/// Returns the password of each URL in `value` that has one, as slices of `value`.
pub(super) fn url_passwords(value: &str) -> impl Iterator<Item = &str> {
    value.split("://").skip(1).filter_map(|after_scheme| {
        let url = after_scheme.split(|c: char| c.is_whitespace() || c == '"').next()?;
        let (user, password) = url.rsplit_once('@')?.0.split_once(':')?;
        // People paste passwords with an unescaped `/`. So the text counts as a port and a path only if nothing but digits
        // precedes the `/`.
        let after_digits = password.trim_start_matches(|c: char| c.is_ascii_digit());
        let is_port = after_digits.len() < password.len() && after_digits.starts_with(['/', '?', '#']);
        let is_password = !password.is_empty() && !is_port && !user.contains(['/', '[']);
        is_password.then_some(password)
    })
}
