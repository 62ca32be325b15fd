//! What `vmtool __far` does: it runs one task at the remote end of a link.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::path::Path;

use vmtool_base::text;
use vmtool_base::user::User;
use vmtool_sandbox::session::RunAs;
use vmtool_settings::{Purpose, RemoteRequest};
use vmtool_store::temporary_workspace::TemporaryWorkspace;

use super::workspace::HistoryArguments;
use super::{Exit, block_on, diff, exec, exit_code_for, log, print, status, tool, undo};
use crate::kubernetes::entrypoint;
use crate::remote::Task;
use crate::remote::remote_end::{self, LinkedTerminal, StartRequest};
use crate::transfer::{self, Direction};

/// Serves the link. The task's exit code and its errors travel over the link, so this process itself exits with 0.
pub fn run() -> Exit {
    let user = User::current()?;
    let _presence = user.pod_name().map(|_| entrypoint::announce_client(&user)).transpose()?;
    let place = user.pod_name().map_or("on the remote machine".to_owned(), |name| format!("in the pod {name}"));
    let work = move |start: StartRequest, terminal| {
        let exit = start.map_err(Into::into).and_then(|(request, task)| run_task(request, task, terminal, user));
        exit_code_for(exit.map_err(|error| format!("{place}: {}", text::describe(&*error)).into()))
    };
    block_on(async { Ok(remote_end::serve(work).await?) })?;
    Ok(0)
}

fn run_task(mut request: RemoteRequest, task: Task, terminal: LinkedTerminal, user: User) -> Exit {
    let temporary = matches!(task, Task::ServeTemporary).then(|| TemporaryWorkspace::create(&user)).transpose()?;
    if let Some(temporary) = &temporary {
        request = request.with_workspace(temporary.path.clone());
    }
    // An upload creates it even in a dry run, which the remote end is not told about.
    let may_create = request.is_for_pod() || matches!(task, Task::Transfer(Direction::Upload));
    ensure_workspace(&request.workspace_for(&user), may_create)?;
    let purpose = match task {
        Task::Interactive(_) => Purpose::Terminal,
        _ if task.has_vm() => Purpose::Session,
        _ => Purpose::Transfer,
    };
    let resolve = |purpose| request.clone().resolve(user.clone(), purpose);
    let settings = resolve(purpose)?;
    let history = HistoryArguments::of(&settings);
    match task {
        Task::Serve | Task::ServeTemporary => block_on(crate::serve::serve(settings)).map(|()| 0),
        Task::Exec(argv) => exec::in_new_vm(argv, RunAs::default(), settings),
        Task::ExecAs(argv, run_as) => exec::in_new_vm(argv, run_as, settings),
        Task::Tool(call) => {
            print(&serde_json::to_string(&tool::in_new_vm(call, settings)?)?)?;
            Ok(0)
        }
        Task::Transfer(direction) => {
            // This bypasses the buffer of standard output, which is flushed by lines.
            let streams = (io::stdin(), File::from(io::stdout().as_fd().try_clone_to_owned()?));
            match transfer::run_remote_end(&settings, direction, streams) {
                Err(error) if !transfer::is_disconnect(&error) => Err(error.into()),
                _ => Ok(0),
            }
        }
        Task::Interactive(interactive) => super::run::at_remote_end(interactive, settings, terminal),
        Task::Log(query) => log::run_here(query, history, user),
        Task::Diff(query) => diff::run_here(query, diff::Style::Exact, history, user),
        Task::Undo(request) => undo::run_here(request, history, user),
        Task::Status(query) => status::at_remote_end(query, &resolve),
    }
}

/// Checks that the workspace exists, or creates it if it `may_create` it.
fn ensure_workspace(workspace: &Path, may_create: bool) -> Result<(), String> {
    let path = workspace.display();
    if may_create {
        std::fs::create_dir_all(workspace)
            .map_err(|error| format!("cannot create {path}: {error}; name another folder with --remote-workspace"))
    } else if workspace.is_dir() {
        Ok(())
    } else {
        Err(format!("there is no folder {path}; run 'vmtool upload' first, or name one with --remote-workspace"))
    }
}
