//! `vmtool mcp`.

use std::sync::Arc;

use vmtool_base::user::User;
use vmtool_settings::{Options, Placement, Purpose};

use super::{Exit, block_on, print_notice};

pub fn run(mut options: Options, user: User) -> Exit {
    // The settings are resolved here too, so that a bad config fails the start and not each call.
    let placement = Placement::resolve(&options, user, Purpose::Session)?;
    if let Placement::Local(settings) = &placement {
        // The workspace is passed by its path, because our current folder would follow it if it were moved away.
        options = options.with_workspace(Some(settings.workspace().to_owned()));
    }
    block_on(crate::mcp::serve(options.to_arguments()?, placement.base().policy(), Arc::new(print_notice))).map(|()| 0)
}
