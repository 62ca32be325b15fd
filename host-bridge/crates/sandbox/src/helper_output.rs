//! Reads what a helper process or the guest's console prints. None of it is trusted.
//!
//! Traces are copied into our log. Of the other lines the last few are kept, to explain why the process ended.

use std::collections::VecDeque;
use std::sync::Mutex;

use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};
use vmtool_base::sync::lock;
use vmtool_base::text;

/// A longer line is split. Every trace fits in one piece.
const MAX_LINE: u64 = 4096;
const MAX_TAIL_LINES: usize = 25;
const MAX_TAIL_BYTES: usize = 8192;
/// How much of one stream is copied into the log, so that a guest cannot fill the host's disk.
const MAX_TRACE_BYTES: usize = 64 << 20;

/// The last lines of a process's output, without its traces and safe to print.
#[derive(Default)]
pub struct OutputTail(Mutex<VecDeque<String>>);

impl OutputTail {
    /// Reads `stream` to its end. `source` labels its traces.
    pub async fn read(&self, source: &str, stream: impl AsyncRead + Unpin) {
        let mut stream = BufReader::new(stream);
        let mut bytes = Vec::new();
        let mut traced_bytes = 0;
        while let Ok(1..) = (&mut stream).take(MAX_LINE).read_until(b'\n', &mut bytes).await {
            let line = String::from_utf8_lossy(&bytes);
            if traced_bytes < MAX_TRACE_BYTES && vmtool_trace::relay(source, &line) {
                // The time and the label that the log adds to each line count too.
                traced_bytes += line.len() + 64;
                if traced_bytes >= MAX_TRACE_BYTES {
                    tracing::warn!("{source} has traced {} MiB, so the rest is dropped", MAX_TRACE_BYTES >> 20);
                }
            } else {
                self.push(&text::printable(&line));
            }
            bytes.clear();
        }
    }

    fn push(&self, line: &str) {
        if line.trim().is_empty() {
            return;
        }
        let mut lines = lock(&self.0);
        lines.push_back(line.trim_end().to_owned());
        while lines.len() > MAX_TAIL_LINES || lines.iter().skip(1).map(String::len).sum::<usize>() > MAX_TAIL_BYTES {
            lines.pop_front();
        }
    }

    pub fn lines(&self) -> Vec<String> {
        lock(&self.0).iter().cloned().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn tail_of(output: &str) -> Vec<String> {
        let tail = OutputTail::default();
        tail.read("test", output.as_bytes()).await;
        tail.lines()
    }

    #[tokio::test]
    async fn traces_and_control_characters_are_left_out() {
        assert_eq!(tail_of("one\r\n\x1eDEBUG a trace\r\n\n\x1b[2Jtwo").await, ["one", "[2Jtwo"]);
    }

    #[tokio::test]
    async fn the_tail_of_a_flood_is_small() {
        assert_eq!(tail_of(&"line\n".repeat(1000)).await.len(), MAX_TAIL_LINES);
        assert!(tail_of(&"x".repeat(1 << 20)).await.concat().len() <= 2 * MAX_TAIL_BYTES);
    }
}
