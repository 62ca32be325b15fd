//! Lists folders before a program stats their files one by one, which then finds them cached.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use ignore::{WalkBuilder, WalkState};

static IS_RUNNING: AtomicBool = AtomicBool::new(false);

/// Starts a walk of up to `entries` names below `folder`, unless one is under way.
pub fn start(folder: PathBuf, entries: usize) {
    if IS_RUNNING.swap(true, Ordering::Relaxed) {
        return;
    }
    tokio::task::spawn_blocking(move || {
        // A thread of its own, as the priority sticks to it.
        std::thread::scope(|scope| std::thread::Builder::new().spawn_scoped(scope, || walk(folder, entries)).map(drop))
            .ok();
        IS_RUNNING.store(false, Ordering::Relaxed);
    });
}

fn walk(folder: PathBuf, entries: usize) {
    // It only helps while it is ahead, and git stats in up to twenty threads.
    rustix::process::setpriority_process(None, -20).ok();
    let seen = AtomicUsize::new(0);
    // What git ignores it does not stat. Only the parallel walker finds ignore files without probing for them.
    let mut builder = WalkBuilder::new(folder);
    builder.hidden(false).parents(false).git_global(false).require_git(false).threads(1);
    builder.filter_entry(|entry| entry.file_name() != ".git").build_parallel().run(|| {
        Box::new(|_| if seen.fetch_add(1, Ordering::Relaxed) < entries { WalkState::Continue } else { WalkState::Quit })
    });
}
