//! Remembers the values of dropped secrets, to find copies of them in other variables.
//!
//! A variable that is named like a secret often holds none, but rather `1`, a region or a folder. So the less a value
//! looks like a secret, the more exact a copy has to be to count.

use std::collections::BTreeSet;

use super::names;

/// A shorter value is never treated as a secret.
const MIN_SECRET_LENGTH: usize = 6;
/// A shorter secret is not searched for inside longer values.
const MIN_EMBEDDED_LENGTH: usize = 8;
/// The same limit for a secret that consists of plain words, which are more likely to occur by chance.
const MIN_EMBEDDED_PHRASE_LENGTH: usize = 12;
/// A run of letters and digits of this length, with at least one digit, looks randomly generated.
const MIN_RANDOM_RUN_LENGTH: usize = 16;

/// Words that are common as the values of settings, and so are never treated as secrets.
const COMMON_SETTINGS: &str = "always default development disabled enabled keyring localhost optional password postgres \
    production required staging";
/// The endings by which a cloud region such as `ap-southeast-2` is recognised.
const COMPASS_POINTS: [&str; 5] = ["north", "south", "east", "west", "central"];

/// Values that must not reach the guest. The type has no `Debug`, so that they cannot reach a log either.
#[derive(Clone, Default)]
pub(super) struct KnownSecrets {
    /// Short or word-like values. Only a variable with exactly such a value is a copy.
    weak: BTreeSet<String>,
    /// Values that are copies inside a longer value too.
    distinctive: BTreeSet<String>,
    /// Randomly generated values. They are copies even inside `PATH` and the other base variables, which the other two
    /// sets never cause to be dropped.
    random: BTreeSet<String>,
}

impl KnownSecrets {
    /// Remembers the value of a variable that is marked as a secret, unless it is too short, a path or an ordinary
    /// setting.
    pub fn add(&mut self, value: &str) {
        let value = value.trim();
        if value.len() < MIN_SECRET_LENGTH || is_path(value) {
            return;
        }
        let set = if looks_random(value) {
            &mut self.random
        } else if is_ordinary_setting(value) {
            return;
        } else if is_weak(value) {
            &mut self.weak
        } else {
            &mut self.distinctive
        };
        set.insert(value.to_owned());
    }

    /// Remembers a value only if it looks randomly generated. This is for a provider's variables, which often hold a
    /// setting such as a model's name.
    pub fn add_if_random(&mut self, value: &str) {
        if looks_random(value) {
            self.add(value);
        }
    }

    pub fn into_values(self) -> Vec<String> {
        [self.weak, self.distinctive, self.random].into_iter().flatten().collect()
    }

    /// Whether the variable `name` with this `value` holds a copy of a known secret.
    pub fn is_copied_in(&self, name: &str, value: &str) -> bool {
        let embeds = |secrets: &BTreeSet<String>| secrets.iter().any(|secret| value.contains(secret));
        if embeds(&self.random) {
            return true;
        }
        (embeds(&self.distinctive) || self.weak.contains(value.trim())) && !names::is_base(name)
    }
}

/// Whether `value` is so short that it could occur inside another value by chance.
fn is_weak(value: &str) -> bool {
    let is_wordy = value.bytes().all(|byte| byte.is_ascii_alphabetic() || b"-_. ".contains(&byte));
    value.len() < if is_wordy { MIN_EMBEDDED_PHRASE_LENGTH } else { MIN_EMBEDDED_LENGTH }
}

fn is_path(value: &str) -> bool {
    ["/", "~/", "./"].iter().any(|start| value.starts_with(start)) && !is_base64(value)
}

/// Whether `value` looks like a key in base64. One such key in 64 starts with a slash, and its mix of upper and lower
/// case distinguishes it from a path.
fn is_base64(value: &str) -> bool {
    let count = |test: fn(&u8) -> bool| value.bytes().filter(test).count();
    value.len() >= 20
        && value.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"+/=".contains(&byte))
        && count(u8::is_ascii_uppercase).min(count(u8::is_ascii_lowercase)) * 5 >= value.len()
}

pub(super) fn looks_random(value: &str) -> bool {
    is_uuid(value) || is_base64(value) || has_random_run(value)
}

pub(super) fn is_uuid(value: &str) -> bool {
    value.len() == 36 && value.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-')
}

/// Whether `value` has a long run of letters and digits, as a generated token has.
pub fn has_random_run(value: &str) -> bool {
    let is_random_run = |run: &str| run.len() >= MIN_RANDOM_RUN_LENGTH && run.bytes().any(|byte| byte.is_ascii_digit());
    value.split(|c: char| !c.is_ascii_alphanumeric()).any(is_random_run)
}

/// Whether `value` is a common word, a small number, a cloud region, or a URL without credentials or a query.
fn is_ordinary_setting(value: &str) -> bool {
    let is_small_number = value.len() < MIN_EMBEDDED_LENGTH && value.bytes().all(|byte| byte.is_ascii_digit());
    let is_region = value
        .trim_end_matches(|c: char| c.is_ascii_digit() || c == '-')
        .split_once('-')
        .is_some_and(|(_, area)| COMPASS_POINTS.iter().any(|point| area.ends_with(point)));
    let is_plain_url = (value.starts_with("http://") || value.starts_with("https://")) && !value.contains(['@', '?']);
    is_small_number
        || is_region
        || is_plain_url
        || COMMON_SETTINGS.split(' ').any(|word| word.eq_ignore_ascii_case(value))
}
