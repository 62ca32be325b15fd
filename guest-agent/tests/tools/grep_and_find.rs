//! Tests the `grep` and `find` tools.

use serde_json::json;
use vmtool_guest_agent::tools::{find, grep};
use vmtool_protocol::tool::ToolResult;

use crate::{Fixture, text};

#[test]
fn ignore_files_above_the_alias_apply() {
    let fixture = Fixture::new();
    fixture.write_file("host/.git", "");
    fixture.write_file("host/.gitignore", "/project/src/hidden.rs\n");
    fixture.write_file("host/project/src/hidden.rs", "needle");
    fixture.write_file("host/project/src/shown.rs", "needle");
    assert_eq!(text(&fixture.call(grep, json!({ "pattern": "needle" }))), "src/shown.rs:1: needle");
    assert_eq!(text(&fixture.call(find, json!({ "pattern": "*.rs", "path": "src" }))), "shown.rs");
}

#[test]
fn the_global_rules_of_fd_are_anchored_at_the_workspace() {
    let fixture = Fixture::new();
    fixture.write_file("home/.config/fd/ignore", "/src/hidden.rs\n");
    fixture.write_file("host/project/src/hidden.rs", "");
    fixture.write_file("host/project/src/shown.rs", "");
    assert_eq!(text(&fixture.call(find, json!({ "pattern": "*", "path": "src" }))), "shown.rs");
}

#[test]
fn an_absolute_pattern_may_name_the_workspace_or_its_alias() {
    let fixture = Fixture::new();
    fixture.write_file("host/project/a.rs", "");
    for pattern in ["workspace/*.rs", "host/project/*.rs"] {
        assert_eq!(text(&fixture.call(find, json!({ "pattern": fixture.path(pattern) }))), "a.rs");
    }
}

#[test]
fn errors_name_the_workspace_and_not_the_alias() {
    let fixture = Fixture::new();
    fixture.write_file("host/project/.ignore", "[z-a]\n");
    fixture.write_file("host/project/src/a.rs", "");
    let result = fixture.call(grep, json!({ "pattern": "x", "path": "src" }));
    let start = format!("rg: {}: line 1: error parsing glob", fixture.path("workspace/.ignore").display());
    assert!(result.is_error && text(&result).starts_with(&start), "{result:?}");
}

#[test]
fn a_line_past_the_heap_limit_gives_a_notice() {
    let fixture = Fixture::new();
    fixture.write_file("host/project/f", "needle\n");
    fixture.set_len("host/project/f", 65 << 20);
    let notice = "[Stopped early in f: a line and its context exceed 64.0MB. Use bash to search it]";
    let result = fixture.call(grep, json!({ "pattern": "needle", "path": "f" }));
    assert_eq!(result, ToolResult::text(format!("f:1: needle\n\n{notice}")));
}

#[test]
fn deeply_nested_braces_are_an_error_and_not_a_crash() {
    let fixture = Fixture::new();
    fixture.write_file("host/project/f", "");
    for depth in [1000, 100_000] {
        let glob = "{a,".repeat(depth) + &"}".repeat(depth);
        assert!(fixture.call(find, json!({ "pattern": glob })).is_error);
        assert!(fixture.call(grep, json!({ "pattern": "x", "glob": glob })).is_error);
    }
}
