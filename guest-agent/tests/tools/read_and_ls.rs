//! Tests the `read` and `ls` tools.

use std::thread;
use std::time::Duration;

use rustix::fs::{CWD, Mode, mkfifoat};
use serde_json::json;
use vmtool_guest_agent::tools::{ls, read};
use vmtool_protocol::tool::{Content, ReadArgs, ToolResult};

use crate::{Fixture, text};

#[test]
fn lines_are_read_correctly_across_a_chunk_boundary() {
    let fixture = Fixture::new();
    // At 11 bytes a line, the first chunk ends inside the euro sign of line 23832.
    let lines: Vec<_> = (1..=50_000).map(|number| format!("xx€{number:05}")).collect();
    fixture.write_file("workspace/f", lines.join("\n"));
    for offset in 23_829..23_835 {
        let result = fixture.call(read, json!({ "path": "f", "offset": offset, "limit": 2 }));
        let notice = format!("[{} more lines in file. Use offset={} to continue.]", 49_999 - offset, offset + 2);
        assert_eq!(text(&result), format!("{}\n{}\n\n{notice}", lines[offset - 1], lines[offset]));
    }
}

#[test]
fn an_image_is_returned_whole() {
    let fixture = Fixture::new();
    fixture.write_file("workspace/f", "GIF89a");
    let result = fixture.call(read, json!({ "path": "f" }));
    assert_eq!(text(&result), "Read image file [image/gif]");
    assert_eq!(result.content[1], Content::Image { data: "R0lGODlh".into(), mime_type: "image/gif".into() });
}

#[test]
fn an_image_over_the_size_limit_is_refused() {
    let fixture = Fixture::new();
    fixture.write_file("workspace/f", "GIF89a");
    fixture.set_len("workspace/f", (32 << 20) + 1);
    let message = "Image f exceeds the 32.0MB limit. Use bash to make a smaller copy, and read that.";
    assert_eq!(fixture.call(read, json!({ "path": "f" })), ToolResult::error(message));
}

#[test]
fn a_fifo_fails_instead_of_blocking() {
    let fixture = Fixture::new();
    mkfifoat(CWD, fixture.write_file("workspace/f", "").with_file_name("fifo"), Mode::RWXU).unwrap();
    assert_eq!(fixture.call(read, json!({ "path": "fifo" })), ToolResult::error("ESPIPE: invalid seek, read"));
}

#[test]
fn an_abort_ends_an_endless_read() {
    let context = Fixture::new().context("/dev/zero");
    let result = thread::scope(|scope| {
        let reader = scope.spawn(|| read(&context, &ReadArgs::default()));
        thread::sleep(Duration::from_millis(20));
        context.cancel.cancel();
        reader.join().unwrap()
    });
    assert_eq!(result, ToolResult::error("Operation aborted"));
}

#[test]
fn ls_sorts_by_locale_and_breaks_ties_by_bytes() {
    let fixture = Fixture::new();
    for name in ["f", "é", "b", "B", "10", "9", "_x", "Dir/inner"] {
        fixture.write_file(&format!("workspace/{name}"), "");
    }
    assert_eq!(text(&fixture.call(ls, json!({}))), "_x\n10\n9\nB\nb\nDir/\né\nf");
}
