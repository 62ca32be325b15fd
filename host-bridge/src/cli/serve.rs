//! `vmtool serve`.

use std::sync::Arc;

use serde_json::json;
use vmtool_base::user::User;
use vmtool_protocol::session::Notice;
use vmtool_settings::{Options, Placement, Purpose, Route};
use vmtool_store::temporary_workspace::TemporaryWorkspace;

use super::link::RemoteSession;
use super::{Exit, block_on, print, print_notice};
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
    // For another machine it stays empty, and only keeps the current folder's settings from applying.
    let workspace = temporary.then(|| TemporaryWorkspace::create(&user)).transpose()?;
    if let Some(workspace) = &workspace {
        options = options.with_workspace(Some(workspace.path.clone()));
    }
    match Placement::resolve(&options, user, Purpose::Session)? {
        Placement::Remote(settings) => {
            // A pod's own workspace is temporary already.
            let is_pod = matches!(settings.route(), Route::Pod(_));
            let task = if temporary && !is_pod { Task::ServeTemporary } else { Task::Serve };
            let mut session = RemoteSession::new(settings, &options)?;
            if temporary {
                session.skip_transfers();
            }
            block_on(serve_remotely(session, task))
        }
        Placement::Local(settings) => block_on(crate::serve::serve(*settings)).map(|()| 0),
    }
}

async fn serve_remotely(mut session: RemoteSession, task: Task) -> Exit {
    session.progress = Some(Arc::new(|message| {
        let notice = json!({"jsonrpc": "2.0", "method": "notice", "params": Notice { message: message.to_owned() }});
        // A failure is recorded, and fails the command in the end.
        print(&notice.to_string()).ok();
    }));
    let (output_closed, abandoned) = (crate::serve::output_closed()?, session.abandoned.clone());
    tokio::spawn(async move { output_closed.await.map(|()| abandoned.cancel()) });
    let settings = session.remote.clone();
    session.run(task, async |link| remote::serve(link, settings, Arc::new(print_notice)).await).await
}
