//! `read` and `ls`.

use std::thread;
use std::time::Duration;

use rustix::fs::{CWD, Mode, mkfifoat};
use serde_json::json;
use vmtool_guest_agent::tools::{ls, read};
use vmtool_protocol::tool::{Content, ReadArgs, ToolResult};

use crate::{Guest, text};

#[test]
fn a_window_is_found_wherever_the_chunks_end() {
    let guest = Guest::new();
    // At 11 bytes a line, the first chunk ends inside the euro sign of line 23832.
    let lines: Vec<_> = (1..=50_000).map(|number| format!("xx€{number:05}")).collect();
    guest.put("workspace/f", lines.join("\n"));
    for offset in 23_829..23_835 {
        let result = guest.call(read, json!({ "path": "f", "offset": offset, "limit": 2 }));
        let notice = format!("[{} more lines in file. Use offset={} to continue.]", 49_999 - offset, offset + 2);
        assert_eq!(text(&result), format!("{}\n{}\n\n{notice}", lines[offset - 1], lines[offset]));
    }
}

#[test]
fn an_image_comes_back_whole_unless_it_is_too_large() {
    let guest = Guest::new();
    guest.put("workspace/f", "GIF89a");
    let result = guest.call(read, json!({ "path": "f" }));
    assert_eq!(text(&result), "Read image file [image/gif]");
    assert_eq!(result.content[1], Content::Image { data: "R0lGODlh".into(), mime_type: "image/gif".into() });

    guest.extend("workspace/f", (32 << 20) + 1);
    let refusal = "Image f exceeds the 32.0MB limit. Use bash to make a smaller copy, and read that.";
    assert_eq!(guest.call(read, json!({ "path": "f" })), ToolResult::error(refusal));
}

#[test]
fn a_fifo_fails_instead_of_blocking() {
    let guest = Guest::new();
    mkfifoat(CWD, guest.put("workspace/f", "").with_file_name("fifo"), Mode::RWXU).unwrap();
    assert_eq!(guest.call(read, json!({ "path": "fifo" })), ToolResult::error("ESPIPE: invalid seek, read"));
}

#[test]
fn an_abort_ends_an_endless_read() {
    let context = Guest::new().context("/dev/zero");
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
    let guest = Guest::new();
    for name in ["f", "é", "b", "B", "10", "9", "_x", "Dir/inner"] {
        guest.put(&format!("workspace/{name}"), "");
    }
    assert_eq!(text(&guest.call(ls, json!({}))), "_x\n10\n9\nB\nb\nDir/\né\nf");
}
