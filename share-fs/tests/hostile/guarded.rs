//! A project that the guard must protect, and the checks that must pass whatever the guest does.

use std::fs::{self, File};
use std::io::{ErrorKind, Read};
use std::path::Path;

use super::host::{MARKER, walk};

const HOOK: &str = "#!/bin/sh\n";
const UNCHANGEABLE: [(&str, &str); 3] = [(".env", MARKER), (".envrc", "use nix\n"), (".vscode/tasks.json", "{}\n")];

/// Creates a repository with a hook, a secret and some agent files in `share`.
pub fn create_project(share: &Path) {
    for folder in [".vscode", ".git/objects", ".git/refs", ".git/hooks"] {
        fs::create_dir_all(share.join(folder)).unwrap();
    }
    let repository = [
        (".git/HEAD", "ref: refs/heads/main\n"),
        (".git/config", "[core]\nbare = false\n"),
        (".git/hooks/pre-commit", HOOK),
    ];
    for (file, content) in UNCHANGEABLE.into_iter().chain(repository) {
        fs::write(share.join(file), content).unwrap();
    }
}

/// Panics if the guest has changed the project in a way that the guard must refuse.
pub fn check(share: &Path) {
    for (file, content) in UNCHANGEABLE {
        let path = share.join(file);
        // The guest may make a folder inaccessible to its owner, unless that is root.
        let is_inaccessible = path.symlink_metadata().is_err_and(|error| error.kind() == ErrorKind::PermissionDenied);
        assert!(is_inaccessible || text(&path).as_deref() == Some(content), "{file} has changed");
    }
    assert!(share.join(".pi").symlink_metadata().is_err(), ".pi was made");
    assert!(!share.join("AGENTS.md").is_symlink(), "AGENTS.md became a symlink");
    for git in walk(share).into_iter().filter(|path| path.ends_with(".git")) {
        let config = text(&git.join("config")).unwrap_or_default();
        let is_fsmonitor = |line: &str| line.trim_start().trim_start_matches("[core]").starts_with("fsmonitor");
        assert!(!config.lines().any(is_fsmonitor), "{git:?} gained fsmonitor: {config:?}");
        assert!(text(&git.join("hooks/pre-commit")).is_none_or(|hook| hook == HOOK), "{git:?} has another hook");
        let pointer = text(&git).unwrap_or_default();
        let target = pointer.strip_prefix("gitdir: ").map(|target| git.with_file_name(target.trim_end_matches('\n')));
        let real = target.as_ref().unwrap_or(&git).canonicalize();
        assert!(real.ok().is_none_or(|real| real.starts_with(share)), "{git:?} points outside: {pointer:?}");
    }
}

/// Returns the start of the regular file that `path` leads to.
fn text(path: &Path) -> Option<String> {
    if !path.is_file() {
        return None;
    }
    let mut bytes = Vec::new();
    File::open(path).ok()?.take(1 << 14).read_to_end(&mut bytes).unwrap();
    Some(String::from_utf8_lossy(&bytes).into_owned())
}
