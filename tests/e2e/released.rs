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

/// Each flag with whether it takes a value, and each value that is listed.
fn promises(help: &str) -> Vec<String> {
    let promises_in = |line: &str| {
        let words: Vec<_> = line.split_whitespace().collect();
        let listed = line
            .split_once("[possible values: ")
            .map(|(_, rest)| rest.trim_end_matches(']').split(", ").map(String::from));
        let own = match words[..] {
            ["-", value, ..] => Some(value.trim_end_matches(':').to_owned()),
            [flag, ..] if flag.starts_with("--") && line.starts_with("      --") => {
                Some(format!("{flag} {}", words.get(1).is_some_and(|next| next.starts_with('<'))))
            }
            _ => None,
        };
        own.into_iter().chain(listed.into_iter().flatten()).collect::<Vec<_>>()
    };
    help.lines().flat_map(promises_in).collect()
}

fn assert_has_form(old: &Value, new: &Value, place: &str) {
    match (old, new) {
        (Value::Object(old), Value::Object(new)) => old.iter().for_each(|(key, old)| {
            assert_has_form(
                old,
                new.get(key).unwrap_or_else(|| panic!("{place} has lost {key}")),
                &format!("{place}.{key}"),
            )
        }),
        // How much a list holds can depend on the machine.
        (Value::Array(old), Value::Array(new)) => {
            old.iter().zip(new).for_each(|(old, new)| assert_has_form(old, new, place))
        }
        _ => assert!(old.is_null() || new.is_null() || old == new, "{place} was {old}, and is {new}"),
    }
}

#[test]
fn every_command_flag_and_json_field_is_still_there() {
    let project = Project::default();
    let now = project.outside("now");
    project.host(&format!(
        "VMTOOL_BIN={} {}/tests/released/capture {} {}/layout:busybox",
        setting("VMTOOL_BIN"),
        setting("VMTOOL_TEST_SOURCE"),
        now.display(),
        setting("VMTOOL_TEST_IMAGES")
    ));
    for release in releases() {
        let both = |old: &Path| [old, &now.join(old.strip_prefix(&release).unwrap())].map(|file| project.read(file));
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
    releases().for_each(|release| crate::serve::replay(&release.join("protocol.txt")));
}
