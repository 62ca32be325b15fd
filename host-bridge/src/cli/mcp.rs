//! `vmtool mcp`.

use std::ffi::OsString;
use std::sync::Arc;

use vmtool_base::user::User;

use super::options::Options;
use super::{Exit, tell};

pub async fn run(options: Options, user: User) -> Exit {
    // Now, so that a bad config fails the start and not each call.
    let (settings, workspace) = match options.to_remote(&user)? {
        Some(remote) => (remote.settings, options.workspace.clone()),
        None => {
            // By its path, since our current folder follows the workspace if that is moved away.
            let settings = options.clone().resolve(user)?;
            let workspace = settings.workspace.clone();
            (settings, Some(workspace))
        }
    };
    let workspace = workspace.into_iter().flat_map(|folder| ["--workspace".into(), folder.into()]);
    let flags = options.to_flags()?.into_iter().map(OsString::from).chain(workspace).collect();
    crate::mcp::serve(flags, &settings.policy, Arc::new(tell)).await.map(|()| 0)
}
