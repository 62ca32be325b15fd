//! What vmtool does at the far end of `--remote`.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::path::Path;

use vmtool_base::user::{User, expand_home};

use super::options::Options;
use super::{Exit, block_on, conclude, exec, print, tool};
use crate::remote::{self, Orders, Task};
use crate::transfer::{self, Direction};

pub fn run() -> Exit {
    let user = User::current()?;
    let work = move |start: Result<(Orders, Task), String>| {
        let exit = start.map_err(Into::into).and_then(|(orders, task)| block_on(carry_out(orders, task, user)));
        conclude(exit.map_err(|error| format!("on the far side: {}", vmtool_base::text::describe(&*error)).into()))
    };
    block_on(async { Ok(remote::far::attend(work).await.map(|()| 0)?) })
}

async fn carry_out(Orders { workspace, flags, near }: Orders, task: Task, user: User) -> Exit {
    let workspace = user.home.join(expand_home(workspace, &user.home));
    provide(&workspace, &task)?;
    let options = Options::from_near_side(workspace, flags, near)?;
    match task {
        Task::Serve => crate::serve::serve(options.resolve(user)?).await.map(|()| 0),
        Task::Exec(words) => exec::in_new_vm(words, options, user).await,
        Task::Tool(call) => {
            Ok(print(&serde_json::to_string(&tool::in_new_vm(call, options, user).await?)?).map(|()| 0)?)
        }
        Task::Transfer(direction) => {
            // Past the standard output's buffer, which goes by lines.
            let streams = (io::stdin(), File::from(io::stdout().as_fd().try_clone_to_owned()?));
            match transfer::follow(&options.resolve(user)?, direction, streams) {
                Err(error) if !transfer::is_cut(&error) => Err(error.into()),
                _ => Ok(0),
            }
        }
    }
}

/// Only an upload makes the folder.
fn provide(workspace: &Path, task: &Task) -> Result<(), String> {
    let path = workspace.display();
    match task {
        _ if workspace.is_dir() => Ok(()),
        Task::Transfer(Direction::Upload) => std::fs::create_dir_all(workspace)
            .map_err(|error| format!("cannot make {path}: {error}; name another folder with --remote-workspace")),
        _ => Err(format!("there is no folder {path}; run 'vmtool upload' first, or name one with --remote-workspace")),
    }
}
