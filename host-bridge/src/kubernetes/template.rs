//! Reads the user's pod template, and merges it into vmtool's pod.

use std::path::Path;

use serde_json::Value;
use vmtool_base::text;
use vmtool_settings::BaseSettings;

/// The fields by which an item of a list is identified. A volume can be mounted twice, so the path comes first.
const MERGE_KEYS: [&str; 2] = ["mountPath", "name"];

/// Reads a part of a pod, in YAML or JSON.
pub fn read(file: &Path, settings: &BaseSettings) -> Result<Value, String> {
    let failure = |problem: &str| format!("cannot use the pod template {}: {problem}", file.display());
    if !settings.is_out_of_guests_reach(file) {
        return Err(failure("a VM could change it; move it out of the workspace"));
    }
    let content =
        std::fs::read_to_string(file).map_err(|error| failure(&format!("{error}; make it a readable UTF-8 file")))?;
    let template: Value = serde_saphyr::from_str(&content)
        .map_err(|error| failure(&text::one_line(error.to_string().lines().next().unwrap_or_default())))?;
    let is_pods_field = |(name, value): (&String, &Value)| match name.as_str() {
        "apiVersion" => value == "v1",
        "kind" => value == "Pod",
        "metadata" | "spec" => value.is_object(),
        _ => false,
    };
    if !template.as_object().is_some_and(|fields| fields.iter().all(is_pods_field)) {
        return Err(failure("write it as one Pod, with `metadata` or `spec` at the top"));
    }
    Ok(template)
}

/// Lays `patch` over `base`. Objects are merged, and null removes a field. Lists of named items, such as containers, are
/// merged by name. Any other value is replaced.
pub fn merge(base: &mut Value, patch: Value) {
    match (base, patch) {
        (Value::Object(fields), Value::Object(changes)) => {
            for (name, change) in changes {
                if change.is_null() {
                    fields.remove(&name);
                } else {
                    merge(fields.entry(name).or_insert(Value::Null), change);
                }
            }
        }
        (Value::Array(items), Value::Array(changes)) if changes.iter().all(|change| key_of(change).is_some()) => {
            for change in changes {
                match items.iter_mut().find(|item| key_of(item) == key_of(&change)) {
                    Some(item) => merge(item, change),
                    None => items.push(change),
                }
            }
        }
        (base, patch @ Value::Object(_)) => {
            *base = Value::Object(Default::default());
            merge(base, patch);
        }
        (base, patch) => *base = patch,
    }
}

fn key_of(item: &Value) -> Option<&Value> {
    MERGE_KEYS.into_iter().find_map(|key| item.get(key))
}
