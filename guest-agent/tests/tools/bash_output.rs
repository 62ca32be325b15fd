//! The result of `bash`.

use std::fs;
use std::path::Path;

use vmtool_guest_agent::tools::{BashOutput, Ending};
use vmtool_protocol::tool::ToolResult;

use crate::{Guest, text};

fn collect(log_dir: &Path, output: &[u8], ending: Ending) -> ToolResult {
    let mut collected = BashOutput::new(log_dir.to_owned());
    output.chunks(7).for_each(|chunk| collected.push(chunk));
    collected.finish(ending)
}

#[test]
fn short_output_gets_a_status_line_and_no_log() {
    let guest = Guest::new();
    let result = |output: &str, ending| collect(&guest.path(""), output.as_bytes(), ending);
    assert_eq!(result("", Ending::Exited(0)), ToolResult::text("(no output)"));
    assert_eq!(result("", Ending::Exited(3)), ToolResult::error("(no output)\n\nCommand exited with code 3"));
    assert_eq!(result("", Ending::Aborted), ToolResult::error("Command aborted"));
    assert_eq!(result("a\n", Ending::TimedOut(2.0)), ToolResult::error("a\n\n\nCommand timed out after 2 seconds"));
    assert_eq!(fs::read_dir(guest.path("")).unwrap().count(), 0);
}

#[test]
fn long_output_keeps_its_end_and_is_logged_byte_for_byte() {
    let guest = Guest::new();
    let output = [&b"\xff\n"[..], &b"x\n".repeat(2500), b"end\n"].concat();
    let result = collect(&guest.path(""), &output, Ending::Exited(0));
    let log = result.details.as_ref().unwrap()["fullOutputPath"].as_str().unwrap();
    let notice = format!("[Showing lines 503-2502 of 2502. Full output: {log}]");
    assert_eq!(text(&result), format!("{}end\n\n{notice}", "x\n".repeat(1999)));
    assert_eq!(fs::read(log).unwrap(), output);
}

#[test]
fn a_log_that_cannot_be_made_is_reported() {
    let result = collect(&Guest::new().path("missing"), &[b'x'; 60_000], Ending::Exited(0));
    let notice = "[Showing last 50.0KB of line 1 (line is 58.6KB). Could not save the full output: ENOENT";
    assert!(!result.is_error && text(&result).contains(notice));
    assert!(result.details.unwrap()["fullOutputError"].is_string());
}
