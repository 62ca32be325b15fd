//! The interfaces of earlier releases, which `tests/released/README.md` describes.

use std::path::{Path, PathBuf};

use serde_json::Value;
use vmtool_tests::{Project, setting};

fn files_in(folder: &Path) -> Vec<PathBuf> {
    let files: Vec<_> = folder.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    assert!(!files.is_empty(), "{folder:?}");
    files
}

fn releases() -> impl Iterator<Item = PathBuf> {
    files_in(&Path::new(&setting("VMTOOL_TEST_SOURCE")).join("tests/released")).into_iter().filter(|path| path.is_dir())
}

/// Returns what a `--help` text promises: each flag with whether it takes a value, and each value that it lists.
fn promises(help: &str) -> Vec<String> {
    let mut promises = Vec::new();
    for line in help.lines() {
        let words: Vec<_> = line.split_whitespace().collect();
        match words[..] {
            ["-", value, ..] => promises.push(value.trim_end_matches(':').to_owned()),
            [flag, ..] if line.starts_with("      --") => {
                let takes_value = words.get(1).is_some_and(|next| next.starts_with('<'));
                promises.push(format!("{flag} {takes_value}"));
            }
            _ => {}
        }
        if let Some((_, values)) = line.split_once("[possible values: ") {
            promises.extend(values.trim_end_matches(']').split(", ").map(String::from));
        }
    }
    promises
}

/// Checks that `new` has every field of `old`, with the same type. In both, `capture` has replaced each value with a
/// fixed one of its type. `place` names the value in a failure's message.
fn assert_has_form(old: &Value, new: &Value, place: &str) {
    match (old, new) {
        (Value::Object(old), Value::Object(new)) => {
            for (key, old) in old {
                let new = new.get(key).unwrap_or_else(|| panic!("{place} has lost {key}"));
                assert_has_form(old, new, &format!("{place}.{key}"));
            }
        }
        // The length of a list can depend on the machine.
        (Value::Array(old), Value::Array(new)) => {
            for (old, new) in old.iter().zip(new) {
                assert_has_form(old, new, place);
            }
        }
        _ => assert!(old.is_null() || new.is_null() || old == new, "{place} was {old}, and is {new}"),
    }
}

#[test]
fn every_command_flag_and_json_field_is_still_there() {
    let project = Project::default();
    let current = project.outside("current");
    project.host(&format!(
        "VMTOOL_BIN={} {}/tests/released/capture {} {}/layout:busybox",
        setting("VMTOOL_BIN"),
        setting("VMTOOL_TEST_SOURCE"),
        current.display(),
        setting("VMTOOL_TEST_IMAGES")
    ));
    for release in releases() {
        let both =
            |old: &Path| [old, &current.join(old.strip_prefix(&release).unwrap())].map(|file| project.read(file));
        for file in files_in(&release.join("help")) {
            let [old, new] = both(&file).map(|help| promises(&help));
            assert!(old.iter().all(|promise| new.contains(promise)), "{file:?}: {old:?} has become {new:?}");
        }
        for file in files_in(&release.join("json")) {
            let [old, new] = both(&file).map(|text| serde_json::from_str(&text).unwrap());
            assert_has_form(&old, &new, &file.to_string_lossy());
        }
    }
}

#[test]
fn the_protocols_examples_get_the_same_answers() {
    for release in releases() {
        crate::serve::replay(&release.join("protocol.txt"));
    }
}
