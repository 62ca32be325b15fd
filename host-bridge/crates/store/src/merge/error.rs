//! Why a merge could not be planned or finished.

use std::io;
use std::path::PathBuf;

use crate::journal::HistoryError;

/// A failure of the whole. A single file that cannot be merged is reported with its outcome instead.
#[derive(Debug, thiserror::Error)]
pub enum MergeError {
    #[error("there is no change at {0}")]
    NoChange(String),
    #[error("the changes are no longer those that were shown, so nothing was done; look at them again")]
    Changed,
    #[error("cannot read the changes in {}", .0.display())]
    Overlay(PathBuf, #[source] io::Error),
    #[error("cannot read the records of earlier merges in {}", .0.display())]
    Records(PathBuf, #[source] io::Error),
    #[error("cannot open the workspace")]
    Workspace(#[source] io::Error),
    #[error("it stopped half-way, with no file half-written; fix the cause, and run it again to finish")]
    Unfinished(#[source] io::Error),
    #[error(transparent)]
    History(#[from] HistoryError),
}
