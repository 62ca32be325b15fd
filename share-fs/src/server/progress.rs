//! Takes a request from its arrival to its reply, in steps between which the server can be unlocked.

use std::sync::Arc;

use zerocopy::IntoBytes;

use super::Server;
use super::decode::read_struct;
use super::encode::{BODY_OFFSET, ReplyBody};
use super::slow_io::{Handled, SlowIo};
use crate::scheduler::{Attempt, Deferral};
use crate::wire::{InHeader, OutHeader, opcode};
use crate::{Reply, Request, Result, SlowWork};

/// After this many tasks, a request does its slow work under the lock. It would otherwise never end while others keep
/// outdating the results.
const MAX_TASKS: usize = 6;

/// How far a request has got.
#[must_use]
pub enum Progress {
    /// It has a reply of this length. That is 0 if it takes no reply, or if the buffer is too small for one.
    Done(usize),
    /// It needs [`SlowRequest::work`], and then [`Server::resume`].
    Slow(SlowRequest),
}

/// A request that has work to do while the server is unlocked.
///
/// One that [`Server::begin`] has returned can wait for any time, or be dropped. One from [`Server::resume`] must be
/// carried on at once, since other requests may wait for it.
pub struct SlowRequest {
    step: Step,
    /// The tasks whose results the next attempt may use.
    tasks: Vec<Arc<dyn SlowWork>>,
}

enum Step {
    Deferred(Deferral),
    /// `outcome` is set once `io` has run.
    Io {
        header: InHeader,
        io: SlowIo,
        outcome: Option<Result<ReplyBody>>,
    },
}

impl SlowRequest {
    /// Does the slow work, or waits for other requests. The buffers must be the request's, from their start.
    pub fn work(&mut self, request: &mut impl Request, reply: &mut impl Reply) {
        match &mut self.step {
            Step::Deferred(Deferral::Thread) => {}
            Step::Deferred(Deferral::Task(task)) => task.run(),
            Step::Deferred(Deferral::Wait(wait)) => wait.wait(),
            Step::Io { io, outcome, .. } => {
                outcome.get_or_insert_with(|| io.run(request, reply));
            }
        }
    }

    /// Returns whether [`Self::work`] would wait for another request to be carried on.
    pub fn is_blocked(&self) -> bool {
        matches!(&self.step, Step::Deferred(Deferral::Wait(wait)) if !wait.is_over())
    }
}

impl Server {
    /// Serves a new request, as far as that is quick.
    pub fn begin(&mut self, request: &mut impl Request, reply: &mut impl Reply) -> Progress {
        self.attempt(Attempt::First, Vec::new(), request, reply)
    }

    /// Goes on with a request after its work. The buffers must be the request's, from their start.
    pub fn resume(&mut self, slow: SlowRequest, request: &mut impl Request, reply: &mut impl Reply) -> Progress {
        let SlowRequest { step, mut tasks } = slow;
        match step {
            Step::Io { header, io, outcome } => {
                let outcome = outcome.unwrap_or_else(|| io.run(request, reply));
                io.finish(&mut self.tree);
                return self.send_reply(&header, outcome, reply);
            }
            Step::Deferred(Deferral::Task(task)) => tasks.push(task),
            // A wait may be what keeps writes from starting, which must not apply to this request itself.
            Step::Deferred(other) => drop(other),
        }
        let attempt = if tasks.len() < MAX_TASKS { Attempt::Later } else { Attempt::Blocking };
        self.attempt(attempt, tasks, request, reply)
    }

    fn attempt(
        &mut self,
        attempt: Attempt,
        tasks: Vec<Arc<dyn SlowWork>>,
        request: &mut impl Request,
        reply: &mut impl Reply,
    ) -> Progress {
        let Ok(header) = read_struct::<InHeader>(request) else { return Progress::Done(0) };
        if attempt == Attempt::First {
            *self.request_counts.entry(opcode::name(header.opcode)).or_default() += 1;
        }
        self.tree.scheduler.set_attempt(attempt);
        let handled = self.dispatch(&header, request, reply);
        let step = match (handled, self.tree.scheduler.end_attempt()) {
            (Ok(Handled::Answered(body)), _) => return self.send_reply(&header, Ok(body), reply),
            (Err(errno), None) => return self.send_reply(&header, Err(errno), reply),
            (Ok(Handled::Started(io)), _) => Step::Io { header, io, outcome: None },
            (Err(_), Some(deferral)) => Step::Deferred(deferral),
        };
        Progress::Slow(SlowRequest { step, tasks })
    }

    fn send_reply(&mut self, header: &InHeader, outcome: Result<ReplyBody>, reply: &mut impl Reply) -> Progress {
        tracing::trace!(
            "{} on node {}: {:?}",
            opcode::name(header.opcode),
            header.nodeid,
            outcome.as_ref().map(|_| ())
        );
        let (error, body_length) = match outcome {
            Ok(ReplyBody::NoReply) => return Progress::Done(0),
            Ok(ReplyBody::InPlace(length)) => (0, length),
            Ok(ReplyBody::Bytes(bytes)) => match reply.write_at(BODY_OFFSET, &bytes) {
                Ok(()) => (0, bytes.len()),
                Err(_) => (-libc::EINVAL, 0),
            },
            Err(errno) => {
                self.tree.note_failure(errno);
                (-errno.raw_os_error(), 0)
            }
        };
        let length = BODY_OFFSET + body_length;
        let header = OutHeader { len: u32::try_from(length).unwrap_or(u32::MAX), error, unique: header.unique };
        Progress::Done(if reply.write_at(0, header.as_bytes()).is_ok() { length } else { 0 })
    }
}
