//! The system calls that end a slow request, which are made while the server is unlocked.

use super::decode::read_struct;
use super::encode::{BODY_OFFSET, ReplyBody};
use crate::tree::{Content, ContentChange, Flush, Tree, WriteInFlight};
use crate::{Reply, Request, Result, wire};

/// What is left to do of a request that has passed every check.
pub(super) enum SlowIo {
    Read { content: Content, offset: u64, size: usize },
    Write(WriteInFlight, ContentChange),
    Sync(Flush),
}

/// How far the server has got with a request that it has accepted.
pub(super) enum Handled {
    Answered(ReplyBody),
    Started(SlowIo),
}

impl SlowIo {
    /// Makes the system calls. `request` is the whole request, from its header on.
    pub fn run(&self, request: &mut impl Request, reply: &mut impl Reply) -> Result<ReplyBody> {
        match self {
            Self::Read { content, offset, size } => {
                content.read_into(reply, BODY_OFFSET, *offset, *size).map(ReplyBody::InPlace)
            }
            Self::Write(write, change) => {
                if let ContentChange::Write { .. } = change {
                    // The guest may have changed these since they were checked, so they are only skipped.
                    read_struct::<wire::InHeader>(request)?;
                    read_struct::<wire::IoIn>(request)?;
                }
                write.apply(change, request).map(|size| ReplyBody::changed(change, size))
            }
            Self::Sync(flush) => flush.run().map(|()| ReplyBody::EMPTY),
        }
    }

    /// Brings the tree up to date afterwards.
    pub fn finish(self, tree: &mut Tree) {
        match self {
            Self::Read { .. } => {}
            Self::Write(write, _) => tree.finish_write(write),
            Self::Sync(flush) => tree.finish_sync(flush),
        }
    }
}
