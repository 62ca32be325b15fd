//! Git's settings in the environment: `GIT_CONFIG_COUNT` pairs of `GIT_CONFIG_KEY_n` and `GIT_CONFIG_VALUE_n`.
//!
//! Git fails if any of these variables is missing, so dropping one means renumbering the others.

use std::collections::BTreeMap;

use super::names;

const COUNT: &str = "GIT_CONFIG_COUNT";
const KEY_PREFIX: &str = "GIT_CONFIG_KEY_";
const VALUE_PREFIX: &str = "GIT_CONFIG_VALUE_";

/// Returns the `n` of a name such as `GIT_CONFIG_KEY_n`, if it is written as git would write it.
fn pair_index(name: &str, prefix: &str) -> Option<usize> {
    let digits = name.strip_prefix(prefix)?;
    digits.parse().ok().filter(|index: &usize| index.to_string() == digits)
}

/// Whether `name` is a `GIT_CONFIG_KEY_n`, which holds a setting's name and is no secret despite the word KEY.
pub(super) fn is_key(name: &str) -> bool {
    pair_index(name, KEY_PREFIX).is_some()
}

/// Whether `name` is the `GIT_CONFIG_VALUE_n` of a setting that carries credentials.
pub(super) fn is_secret_value(name: &str, env: &BTreeMap<String, String>) -> bool {
    let setting = pair_index(name, VALUE_PREFIX).and_then(|index| env.get(&format!("{KEY_PREFIX}{index}")));
    setting.is_some_and(|setting| names::is_secret(setting) || setting.to_ascii_lowercase().ends_with(".extraheader"))
}

/// Removes from `kept` each key without a value and each value without a key, and returns their names. The complete
/// pairs are renumbered from 0, and the count is updated.
pub(super) fn remove_incomplete_pairs(kept: &mut BTreeMap<String, String>) -> Vec<String> {
    // Without a count, git ignores the rest.
    let Some(count) = kept.get(COUNT).and_then(|count| count.parse::<usize>().ok()) else { return Vec::new() };
    let is_counted =
        |name: &str| pair_index(name, KEY_PREFIX).or(pair_index(name, VALUE_PREFIX)).is_some_and(|index| index < count);
    let mut members: BTreeMap<_, _> = kept.extract_if(.., |name, _| is_counted(name)).collect();
    let mut whole_pairs: Vec<usize> = members.keys().filter_map(|name| pair_index(name, KEY_PREFIX)).collect();
    whole_pairs.retain(|index| members.contains_key(&format!("{VALUE_PREFIX}{index}")));
    whole_pairs.sort_unstable();
    for (new, old) in whole_pairs.iter().enumerate() {
        for prefix in [KEY_PREFIX, VALUE_PREFIX] {
            if let Some(text) = members.remove(&format!("{prefix}{old}")) {
                kept.insert(format!("{prefix}{new}"), text);
            }
        }
    }
    kept.insert(COUNT.to_owned(), whole_pairs.len().to_string());
    members.into_keys().collect()
}
