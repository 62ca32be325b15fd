//! The guard's first look at the shares, which finds the repositories and secrets that are linked from elsewhere.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use rustix::fs::FileType;

use super::disk::GuardDisk;
use super::git::repository_marked_by;
use super::secret_patterns::SecretPatterns;
use crate::task::Job;

/// How many names of each share are visited.
const MAX_NAMES: usize = 200_000;

/// Walks the shares. The guest cannot change them meanwhile, since every change waits for the result.
pub(crate) struct FirstScan {
    pub(super) disk: Arc<GuardDisk>,
    pub(super) patterns: Arc<SecretPatterns>,
}

/// The paths that the guard has to remember.
#[derive(Default)]
pub(crate) struct Findings {
    /// The names that can make their folder a repository.
    pub(super) markers: Vec<PathBuf>,
    pub(super) secret_names: Vec<PathBuf>,
}

impl Job for FirstScan {
    type Output = Findings;

    fn run(&self) -> Findings {
        let start = Instant::now();
        let mut findings = Findings::default();
        let should_enter = |folder: &Path| !folder.ends_with(".git/objects");
        // The first share is the workspace.
        // Other read-only shares are skipped, since they can be huge and cannot be changed.
        for (_, root) in self.disk.roots.iter().enumerate().filter(|(index, root)| *index == 0 || root.is_writable) {
            self.disk.walk_bounded(&root.path, MAX_NAMES, should_enter, |found| {
                if repository_marked_by(&found.path).is_some() {
                    findings.markers.push(found.path.clone());
                }
                if found.kind != FileType::Directory && self.patterns.secrecy(&found.path).is_some() {
                    findings.secret_names.push(found.path.clone());
                }
            });
        }
        tracing::debug!("the guard scanned the shares in {:?}", start.elapsed());
        findings
    }
}
