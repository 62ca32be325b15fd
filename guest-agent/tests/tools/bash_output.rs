//! Tests how the result of `bash` is built from its output.

use std::fs;
use std::path::Path;

use vmtool_guest_agent::tools::{BashOutcome, BashOutput};
use vmtool_protocol::tool::ToolResult;

use crate::{Fixture, text};

/// Feeds `output` in small chunks, and returns the result.
fn collect(log_folder: &Path, output: &[u8], outcome: BashOutcome) -> ToolResult {
    let mut collected = BashOutput::new(log_folder.to_owned());
    for chunk in output.chunks(7) {
        collected.push(chunk);
    }
    collected.finish(outcome)
}

/// Returns the result for a short output, after checking that no log was written for it.
fn collect_short(output: &str, outcome: BashOutcome) -> ToolResult {
    let fixture = Fixture::new();
    let result = collect(&fixture.path(""), output.as_bytes(), outcome);
    assert_eq!(fs::read_dir(fixture.path("")).unwrap().count(), 0);
    result
}

#[test]
fn empty_output_gets_a_placeholder() {
    assert_eq!(collect_short("", BashOutcome::Exited(0)), ToolResult::text("(no output)"));
}

#[test]
fn a_failed_command_reports_its_exit_code() {
    let expected = ToolResult::error("(no output)\n\nCommand exited with code 3");
    assert_eq!(collect_short("", BashOutcome::Exited(3)), expected);
}

#[test]
fn an_aborted_command_gets_a_status_line_and_no_placeholder() {
    assert_eq!(collect_short("", BashOutcome::Aborted), ToolResult::error("Command aborted"));
}

#[test]
fn a_timeout_is_reported_after_the_output() {
    let expected = ToolResult::error("a\n\n\nCommand timed out after 2 seconds");
    assert_eq!(collect_short("a\n", BashOutcome::TimedOut(2.0)), expected);
}

#[test]
fn long_output_keeps_its_end_and_is_logged_byte_for_byte() {
    let fixture = Fixture::new();
    let output = [&b"\xff\n"[..], &b"x\n".repeat(2500), b"end\n"].concat();
    let result = collect(&fixture.path(""), &output, BashOutcome::Exited(0));
    let log = result.details.as_ref().unwrap()["fullOutputPath"].as_str().unwrap();
    let notice = format!("[Showing lines 503-2502 of 2502. Full output: {log}]");
    assert_eq!(text(&result), format!("{}end\n\n{notice}", "x\n".repeat(1999)));
    assert_eq!(fs::read(log).unwrap(), output);
}

#[test]
fn a_log_that_cannot_be_made_is_reported() {
    let result = collect(&Fixture::new().path("missing"), &[b'x'; 60_000], BashOutcome::Exited(0));
    let notice = "[Showing last 50.0KB of line 1 (line is 58.6KB). Could not save the full output: ENOENT";
    assert!(!result.is_error && text(&result).contains(notice));
    assert!(result.details.unwrap()["fullOutputError"].is_string());
}
