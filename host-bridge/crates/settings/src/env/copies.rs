//! Finds the values of denied variables under other names.
//!
//! A denied variable often holds no secret at all (`1`, a region, a folder), so the less a value looks like one, the
//! closer a copy has to be.

use std::collections::BTreeSet;

const SHORTEST_SECRET: usize = 6;
const SHORTEST_EMBEDDED_SECRET: usize = 8;
/// From this length on, even plain words are unlikely to turn up by chance.
const SHORTEST_EMBEDDED_PHRASE: usize = 12;
const SHORTEST_RANDOM_RUN: usize = 16;

const SETTINGS: &str = "always default development disabled enabled keyring localhost optional password postgres \
    production required staging";
const COMPASS_POINTS: [&str; 5] = ["north", "south", "east", "west", "central"];

/// Values that must not reach the guest. It has no `Debug`, so that they cannot reach a log either.
#[derive(Clone, Default)]
pub(super) struct Secrets {
    /// Short or word-like: only an exact copy counts.
    weak: BTreeSet<String>,
    /// Count inside a longer value too.
    distinctive: BTreeSet<String>,
    /// Machine-made: count even inside `PATH` and the other base variables.
    random: BTreeSet<String>,
}

impl Secrets {
    /// Remembers a value that its variable declares to be secret.
    pub fn add(&mut self, value: &str) {
        let value = value.trim();
        if value.len() < SHORTEST_SECRET || is_path(value) {
            return;
        }
        let set = if looks_random(value) {
            &mut self.random
        } else if is_setting(value) {
            return;
        } else if is_weak(value) {
            &mut self.weak
        } else {
            &mut self.distinctive
        };
        set.insert(value.to_owned());
    }

    /// Remembers a value that may as well be a setting, such as a model's name, only if it looks machine-made.
    pub fn add_if_random(&mut self, value: &str) {
        if looks_random(value) {
            self.add(value);
        }
    }

    pub fn into_values(self) -> Vec<String> {
        [self.weak, self.distinctive, self.random].into_iter().flatten().collect()
    }

    pub fn copied_in(&self, value: &str, is_base_variable: bool) -> bool {
        let embeds = |secrets: &BTreeSet<String>| secrets.iter().any(|secret| value.contains(secret));
        embeds(&self.random) || (!is_base_variable && (embeds(&self.distinctive) || self.weak.contains(value.trim())))
    }
}

fn is_weak(value: &str) -> bool {
    let is_wordy = value.bytes().all(|byte| byte.is_ascii_alphabetic() || b"-_. ".contains(&byte));
    value.len() < if is_wordy { SHORTEST_EMBEDDED_PHRASE } else { SHORTEST_EMBEDDED_SECRET }
}

fn is_path(value: &str) -> bool {
    ["/", "~/", "./"].iter().any(|start| value.starts_with(start)) && !is_base64(value)
}

/// One key in 64 starts with a slash; its many capitals tell it from a path.
fn is_base64(value: &str) -> bool {
    let count = |test: fn(&u8) -> bool| value.bytes().filter(test).count();
    value.len() >= 20
        && value.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"+/=".contains(&byte))
        && count(u8::is_ascii_uppercase).min(count(u8::is_ascii_lowercase)) * 5 >= value.len()
}

fn looks_random(value: &str) -> bool {
    let is_uuid = value.len() == 36 && value.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-');
    let is_random_run = |run: &str| run.len() >= SHORTEST_RANDOM_RUN && run.bytes().any(|byte| byte.is_ascii_digit());
    is_uuid || is_base64(value) || value.split(|c: char| !c.is_ascii_alphanumeric()).any(is_random_run)
}

/// A common word, a small number, a cloud region or a plain address.
fn is_setting(value: &str) -> bool {
    let is_small_number = value.len() < SHORTEST_EMBEDDED_SECRET && value.bytes().all(|byte| byte.is_ascii_digit());
    let is_region = value
        .trim_end_matches(|c: char| c.is_ascii_digit() || c == '-')
        .split_once('-')
        .is_some_and(|(_, area)| COMPASS_POINTS.iter().any(|point| area.ends_with(point)));
    let is_address = (value.starts_with("http://") || value.starts_with("https://")) && !value.contains(['@', '?']);
    is_small_number || is_region || is_address || SETTINGS.split(' ').any(|word| word.eq_ignore_ascii_case(value))
}
