//! Tests the `write` and `edit` tools.

use std::os::unix::fs::symlink;
use std::{fs, thread};

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use serde_json::json;
use vmtool_guest_agent::tools::{edit, write};
use vmtool_protocol::tool::{ToolResult, WriteArgs};

use crate::{Fixture, text};

fn replace(fixture: &Fixture, path: &str, old: &str, new: &str) -> ToolResult {
    fixture.call(edit, json!({ "path": path, "edits": [{ "oldText": old, "newText": new }] }))
}

/// Returns what a file with `content` holds after one successful replacement.
fn edited(content: &[u8], old: &str, new: &str) -> Vec<u8> {
    let fixture = Fixture::new();
    let path = fixture.write_file("workspace/f", content);
    assert_eq!(text(&replace(&fixture, "f", old, new)), "Successfully replaced 1 block(s) in f.");
    fs::read(path).unwrap()
}

#[test]
fn invalid_bytes_survive_on_a_line_that_a_fuzzy_match_rewrites() {
    assert_eq!(edited(b"\xff\r\n\xe9 it\xe2\x80\x99s \xfe \r\n", "it's", "is"), b"\xff\r\n\xe9 is \xfe\r\n");
}

#[test]
fn invalid_bytes_inside_a_match_survive_if_the_new_text_repeats_them() {
    assert_eq!(edited(b"\xff caf\xe9 \xfe", "caf\u{fffd}", "a caf\u{fffd}"), b"\xff a caf\xe9 \xfe");
}

#[test]
fn invalid_bytes_inside_a_match_are_dropped_if_the_new_text_lacks_them() {
    assert_eq!(edited(b"\xff caf\xe9 \xfe", "caf\u{fffd}", "café"), b"\xff caf\xc3\xa9 \xfe");
}

#[test]
fn a_new_replacement_character_is_written_as_itself() {
    assert_eq!(edited(b"\xff x \xfe", "x", "\u{fffd}"), b"\xff \xef\xbf\xbd \xfe");
}

proptest! {
    #[test]
    fn an_exact_edit_leaves_every_other_byte_alone(
        [before, after] in [(); 2].map(|()| vec(select(&b"a \r\n\xef\xbb\xbf\xbd\xe2\x80\xff"[..]), 0..24)),
    ) {
        let around = |middle: &[u8]| [&before, middle, &after].concat();
        prop_assert_eq!(edited(&around(b"OLD"), "OLD", "NEW!"), around(b"NEW!"));
    }
}

#[test]
fn details_show_the_change_with_four_lines_of_context() {
    let fixture = Fixture::new();
    fixture.write_file("workspace/f", "1\n2\n3\n4\n5\n6\n7\n8\n9\nlast");
    let expected = json!({
        "diff": "    ...\n  6 6\n  7 7\n  8 8\n  9 9\n-10 last\n+10 end",
        "patch": "--- f\n+++ f\n@@ -6,5 +6,5 @@\n 6\n 7\n 8\n 9\n-last\n\\ No newline at end of file\n+end\n",
        "firstChangedLine": 10,
    });
    assert_eq!(replace(&fixture, "f", "last", "end\n").details, Some(expected));
}

#[test]
fn concurrent_edits_through_different_links_lose_no_update() {
    let fixture = Fixture::new();
    let names = ["file", "soft", "hard"];
    let lines = |state| names.map(|name| (0..50).map(|n| format!("{state} {name} {n}\n")).collect::<String>()).concat();
    let path = fixture.write_file("workspace/file", lines("old"));
    symlink("file", fixture.path("workspace/soft")).unwrap();
    fs::hard_link(&path, fixture.path("workspace/hard")).unwrap();
    thread::scope(|scope| {
        for name in names {
            let fixture = &fixture;
            scope.spawn(move || {
                for n in 0..50 {
                    replace(fixture, name, &format!("old {name} {n}\n"), &format!("newer {name} {n}\n"));
                }
            });
        }
    });
    assert_eq!(fs::read_to_string(path).unwrap(), lines("newer"));
}

#[test]
fn a_huge_file_is_refused_with_an_alternative() {
    let fixture = Fixture::new();
    fixture.write_file("workspace/f", "old");
    fixture.set_len("workspace/f", (32 << 20) + 1);
    let message = "Could not edit file: f. It exceeds the 32.0MB limit. Use bash, such as sed -i.";
    assert_eq!(replace(&fixture, "f", "old", "new"), ToolResult::error(message));
}

#[test]
fn write_names_the_parent_that_cannot_be_created() {
    let fixture = Fixture::new();
    let link = fixture.write_file("workspace/f", "").with_file_name("dangling");
    symlink("nowhere", &link).unwrap();
    let result = fixture.call(write, json!({ "path": "dangling/a/b", "content": "" }));
    assert_eq!(result, ToolResult::error(format!("ENOTDIR: not a directory, mkdir '{}'", link.display())));
}

#[test]
fn an_aborted_write_creates_nothing() {
    let fixture = Fixture::new();
    let context = fixture.context("f");
    context.cancel.cancel();
    assert_eq!(write(&context, &WriteArgs::default()), ToolResult::error("Operation aborted"));
    assert!(!context.workspace.exists());
}
