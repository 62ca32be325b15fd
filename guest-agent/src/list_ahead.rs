//! Lists folders ahead of a program that stats their files one by one, so that it finds the attributes cached.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread;

use ignore::{WalkBuilder, WalkState};
use vmtool_trace::OrTrace;

const HIGHEST_PRIORITY: i32 = -20;

static IS_RUNNING: AtomicBool = AtomicBool::new(false);

/// Starts a background walk of up to `max_entries` entries below `folder`, unless a walk is already running.
pub fn start(folder: PathBuf, max_entries: usize) {
    if IS_RUNNING.swap(true, Ordering::Relaxed) {
        return;
    }
    tokio::task::spawn_blocking(move || {
        // The walk raises its thread's priority, so it gets a thread that the tools will not reuse.
        thread::scope(|scope| {
            thread::Builder::new().spawn_scoped(scope, || walk(folder, max_entries)).ok_or_trace("start listing ahead");
        });
        IS_RUNNING.store(false, Ordering::Relaxed);
    });
}

fn walk(folder: PathBuf, max_entries: usize) {
    // The walk helps only while it stays ahead of the program, and git stats in up to twenty threads.
    rustix::process::setpriority_process(None, HIGHEST_PRIORITY).ok_or_trace("raise the priority of listing ahead");
    let visited = AtomicUsize::new(0);
    // The walk obeys ignore files, because git does not stat the files that it ignores.
    let mut builder = WalkBuilder::new(folder);
    builder.hidden(false).parents(false).git_global(false).require_git(false);
    builder.filter_entry(|entry| entry.file_name() != ".git");
    // Only the parallel walker finds ignore files in a folder's listing. The serial one looks each name up.
    builder.threads(1).build_parallel().run(|| {
        Box::new(|_| {
            if visited.fetch_add(1, Ordering::Relaxed) < max_entries { WalkState::Continue } else { WalkState::Quit }
        })
    });
}
