//! Git's settings in the environment: `GIT_CONFIG_COUNT` pairs of `GIT_CONFIG_KEY_n` and `GIT_CONFIG_VALUE_n`.
//!
//! Git fails if one member is missing, so they cannot be dropped one by one.

use std::collections::BTreeMap;

use super::names;

const COUNT: &str = "GIT_CONFIG_COUNT";
const KEY: &str = "GIT_CONFIG_KEY_";
const VALUE: &str = "GIT_CONFIG_VALUE_";

fn index(name: &str, prefix: &str) -> Option<usize> {
    let digits = name.strip_prefix(prefix)?;
    digits.parse().ok().filter(|index: &usize| index.to_string() == digits)
}

/// Whether `name` holds a setting's name, so that the KEY in it means no secret.
pub(super) fn is_key(name: &str) -> bool {
    index(name, KEY).is_some()
}

/// Whether `name` holds the value of a setting that carries credentials.
pub(super) fn is_secret_value(name: &str, env: &BTreeMap<String, String>) -> bool {
    let setting = index(name, VALUE).and_then(|index| env.get(&format!("{KEY}{index}")));
    setting.is_some_and(|setting| names::is_secret(setting) || setting.to_ascii_lowercase().ends_with(".extraheader"))
}

/// Renumbers the whole pairs in `kept` from 0, and returns the names of the members that it had to remove.
pub(super) fn close_gaps(kept: &mut BTreeMap<String, String>) -> Vec<String> {
    // Without a count, git ignores the rest.
    let Some(count) = kept.get(COUNT).and_then(|count| count.parse::<usize>().ok()) else { return Vec::new() };
    let is_counted = |name: &str| index(name, KEY).or(index(name, VALUE)).is_some_and(|index| index < count);
    let mut members: BTreeMap<_, _> = kept.extract_if(.., |name, _| is_counted(name)).collect();
    let mut whole_pairs: Vec<usize> = members.keys().filter_map(|name| index(name, KEY)).collect();
    whole_pairs.retain(|index| members.contains_key(&format!("{VALUE}{index}")));
    whole_pairs.sort_unstable();
    for (new, old) in whole_pairs.iter().enumerate() {
        for prefix in [KEY, VALUE] {
            kept.extend(members.remove(&format!("{prefix}{old}")).map(|text| (format!("{prefix}{new}"), text)));
        }
    }
    kept.insert(COUNT.to_owned(), whole_pairs.len().to_string());
    members.into_keys().collect()
}
