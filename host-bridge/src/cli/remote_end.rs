//! What `vmtool __far` does: it runs one task at the remote end of `--remote`.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::path::Path;

use vmtool_base::text;
use vmtool_base::user::User;
use vmtool_sandbox::session::RunAs;
use vmtool_settings::{Purpose, RemoteRequest};
use vmtool_store::temporary_workspace::TemporaryWorkspace;

use super::{Exit, block_on, exec, exit_code_for, print, tool};
use crate::remote::Task;
use crate::remote::remote_end::{self, StartRequest};
use crate::transfer::{self, Direction};

/// Serves the link. The task's exit code and its errors travel over the link, so this process itself exits with 0.
pub fn run() -> Exit {
    let user = User::current()?;
    let work = move |start: StartRequest| {
        let exit = start.map_err(Into::into).and_then(|(request, task)| run_task(request, task, user));
        exit_code_for(exit.map_err(|error| format!("on the remote machine: {}", text::describe(&*error)).into()))
    };
    block_on(async { Ok(remote_end::serve(work).await?) })?;
    Ok(0)
}

fn run_task(mut request: RemoteRequest, task: Task, user: User) -> Exit {
    let temporary = matches!(task, Task::ServeTemporary).then(|| TemporaryWorkspace::create(&user)).transpose()?;
    if let Some(temporary) = &temporary {
        request = request.with_workspace(temporary.path.clone());
    }
    ensure_workspace(&request.workspace_for(&user), &task)?;
    let purpose = if matches!(task, Task::Transfer(_)) { Purpose::Transfer } else { Purpose::Session };
    let settings = request.resolve(user, purpose)?;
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
    }
}

/// Checks that the workspace exists. An upload creates it, even in a dry run, which the remote end is not told about.
fn ensure_workspace(workspace: &Path, task: &Task) -> Result<(), String> {
    let path = workspace.display();
    match task {
        _ if workspace.is_dir() => Ok(()),
        Task::Transfer(Direction::Upload) => std::fs::create_dir_all(workspace)
            .map_err(|error| format!("cannot create {path}: {error}; name another folder with --remote-workspace")),
        _ => Err(format!("there is no folder {path}; run 'vmtool upload' first, or name one with --remote-workspace")),
    }
}
