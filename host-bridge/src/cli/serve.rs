//! `vmtool serve`.

use std::sync::Arc;

use vmtool_base::user::User;
use vmtool_settings::{Options, Placement, Purpose};
use vmtool_store::temporary_workspace::TemporaryWorkspace;

use super::{Exit, block_on, print_notice};
use crate::remote::{self, Task};

#[derive(clap::Args)]
pub struct ServeArguments {
    /// Use a new, empty workspace, which is deleted when the session ends
    #[arg(long, conflicts_with_all = ["workspace", "remote_workspace"])]
    temporary: bool,
    #[command(flatten)]
    options: Options,
}

pub fn run(ServeArguments { temporary, mut options }: ServeArguments, user: User) -> Exit {
    // With `--remote` it stays empty, and only keeps the current folder's settings from applying.
    let workspace = temporary.then(|| TemporaryWorkspace::create(&user)).transpose()?;
    if let Some(workspace) = &workspace {
        options = options.with_workspace(Some(workspace.path.clone()));
    }
    match Placement::resolve(&options, user, Purpose::Session)? {
        Placement::Remote(settings) => {
            let task = if temporary { Task::ServeTemporary } else { Task::Serve };
            block_on(remote::serve(*settings, task, Arc::new(print_notice)))
        }
        Placement::Local(settings) => block_on(crate::serve::serve(*settings)).map(|()| 0),
    }
}
