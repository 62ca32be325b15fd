//! Runs an operation on the guest's files as one call: it is logged, checked against the policy and journalled.

use serde::Serialize;
use tokio::io::AsyncRead;
use tokio_util::sync::CancellationToken;
use vmtool_base::text;
use vmtool_protocol::error::{ErrorKind, kind_from_guest};
use vmtool_protocol::files::{FileFailure, FileOperation, FileRequest, FileResult};
use vmtool_protocol::guest::{AgentClient, ResourceReport};
use vmtool_settings::workdir::Caller;
use vmtool_store::audit::CallOutcome;

use super::call::{self, Access, CallContext};
use super::denials::DenialScope;
use super::error::SessionError;
use super::streams::{self, OutputSink};
use crate::vm::{Vm, VmError, new_call};

/// How much of the guest's error message is passed on.
const MAX_CAUSE_CHARS: usize = 1000;

/// An operation, as a client asks for it.
pub struct FileCall {
    pub operation: FileOperation,
    /// A guest path, which may be relative to the workspace.
    pub path: String,
    /// The account whose permissions apply, if it is not that of the commands.
    pub user: Option<String>,
}

/// The result of an operation that has succeeded. Programs read its JSON, so fields may only be added.
#[derive(Serialize)]
pub struct FileOutcome {
    #[serde(flatten)]
    result: FileResult,
    /// The call's name in the audit log and the journal.
    call: String,
    notes: Vec<String>,
}

/// Runs an operation, which uses `input` or `output` if it has bytes to move.
pub async fn run(
    context: &CallContext,
    FileCall { mut operation, path, user }: FileCall,
    input: impl AsyncRead + Unpin,
    output: impl OutputSink,
    cancel: &CancellationToken,
) -> Result<FileOutcome, SessionError> {
    let (paths, policy) = (context.settings.paths(), context.settings.policy());
    let destination = if let FileOperation::Rename { to } = &operation { Some(to.clone()) } else { None };
    let arguments = serde_json::json!({"path": path, "to": destination, "user": user});
    let mut record = context.log_call(operation.method(), arguments, &[]);
    let failure = |kind, cause: &str| SessionError::File(kind, format!("{}: {cause}", text::one_line(&path)));
    let target = paths.to_guest_exactly(&path);
    let mut forms = paths.forms_of_exact(&target);
    if let FileOperation::Rename { to } = &mut operation {
        *to = paths.to_guest_exactly(to);
        forms.extend(paths.forms_of_exact(to));
    }
    if let Err(blocked) = policy.check_path(operation.tool(), &forms) {
        return Err(failure(ErrorKind::PermissionDenied, &call::record_blocked(blocked, &mut record)));
    }
    let access = if operation.tool() == "write" { Access::Write } else { Access::Read };
    let Some(active) = context.begin(&record, Caller::Session, access, &target, cancel).await? else {
        record.outcome = CallOutcome::Aborted;
        return Err(failure(ErrorKind::Aborted, "it was cancelled"));
    };
    let request = FileRequest { operation, path: target, user, denied_paths: policy.denied_paths(), port: None };
    let mut outcome = run_in_guest(&active.vm, request, input, output, cancel).await?;
    // The guest cannot tell an input that was cut short from one that has ended.
    if cancel.is_cancelled() {
        outcome = Err(FileFailure { kind: ErrorKind::Aborted, message: "it was cancelled".to_owned() });
    }
    let has_skipped = outcome.as_ref().is_ok_and(|result| result.skipped.as_ref().is_some_and(|all| !all.is_empty()));
    let scope = match access {
        _ if outcome.is_err() || has_skipped => DenialScope::FailedTool,
        Access::Write => DenialScope::Write,
        _ => DenialScope::None,
    };
    record.outcome = match &outcome {
        Ok(_) => CallOutcome::Ok,
        Err(_) if cancel.is_cancelled() => CallOutcome::Aborted,
        Err(_) => CallOutcome::Error,
    };
    let notes = active.end(ResourceReport::default(), scope, &mut record).await;
    match outcome {
        Ok(result) => {
            record.result_bytes = result.size.unwrap_or(0);
            Ok(FileOutcome { result, call: context.call_name(&record), notes })
        }
        Err(FileFailure { kind, message }) => {
            let lines: Vec<_> =
                [text::one_line(&message).chars().take(MAX_CAUSE_CHARS).collect()].into_iter().chain(notes).collect();
            Err(failure(kind_from_guest(kind), &lines.join("\n")))
        }
    }
}

async fn run_in_guest(
    vm: &Vm,
    request: FileRequest,
    input: impl AsyncRead + Unpin,
    output: impl OutputSink,
    cancel: &CancellationToken,
) -> Result<Result<FileResult, FileFailure>, VmError> {
    let (has_input, has_output) = (request.operation.has_input(), request.operation.has_output());
    let (port, stream) = if has_input || has_output { Some(vm.offer_stream().await?) } else { None }.unzip();
    let call = new_call();
    let ended = CancellationToken::new();
    let run = async {
        let _ended = ended.clone().drop_guard();
        vm.supervise(call, None, cancel, vm.agent.access_file(call, FileRequest { port, ..request })).await
    };
    let copy = async {
        let is_complete = match stream {
            Some(guest) if has_input => {
                streams::copy_input(input, guest, cancel, &ended).await;
                true
            }
            Some(guest) => streams::copy_output(guest, output, &ended).await.is_some(),
            None => true,
        };
        Ok(is_complete)
    };
    match tokio::try_join!(biased; run, copy)? {
        (outcome, true) => Ok(outcome),
        (_, false) => Err(vm.stop_as_unresponsive().await),
    }
}
