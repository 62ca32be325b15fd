//! Chooses which of the workspace's two paths in the guest commands start at.

use std::path::Path;

use vmtool_base::user::{User, canonical_so_far};
use vmtool_protocol::setup::WORKSPACE;

use crate::config::{Config, Workdir};
use crate::git_layout;
use crate::project_tools::ProjectTools;

/// If this variable is `auto`, that is the default workdir of `vmtool serve`. Pi's extension and `vmtool mcp` set it. It
/// is not a flag, because the config must override it, and an older vmtool at the other end must ignore it.
pub const DEFAULT_VARIABLE: &str = "VMTOOL_DEFAULT_WORKDIR";

/// Who a command is run for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Caller {
    /// The session's own client, or a user in a terminal.
    Session,
    /// `vmtool exec` or `vmtool tool`, which has joined the session with `--session`.
    JoinedProgram,
}

/// The guest paths at which a session's commands start.
pub(crate) struct Workdirs {
    session: String,
    joined_program: String,
}

impl Workdirs {
    /// `default` applies unless `config` has a choice. `workspace` is canonical.
    pub fn choose(config: &Config, default: Workdir, workspace: &Path, user: &User) -> Self {
        let wants_host_path = match config.workdir.unwrap_or(default) {
            Workdir::Workspace => false,
            Workdir::Host => true,
            Workdir::Auto => {
                git_layout::detect(workspace, &canonical_so_far(&user.home)).needs_host_path()
                    || (config.image.is_none() && ProjectTools::detect(workspace, None).stores_paths())
            }
        };
        // At `/`, the workspace would cover the guest's root.
        let is_at_host_path = wants_host_path && workspace.parent().is_some();
        let session = if is_at_host_path { workspace.to_string_lossy().into_owned() } else { WORKSPACE.to_owned() };
        let follows_session = config.workdir.is_some() || Path::new(&session).starts_with(WORKSPACE);
        Self { joined_program: if follows_session { session.clone() } else { WORKSPACE.to_owned() }, session }
    }

    pub fn of(&self, caller: Caller) -> &str {
        match caller {
            Caller::Session => &self.session,
            Caller::JoinedProgram => &self.joined_program,
        }
    }
}

/// Whether the guest has the workspace at `/workspace` when commands start at `workdir`. It does not if `/workspace` is
/// needed as a parent of that path.
pub(crate) fn keeps_workspace_path(workdir: &str) -> bool {
    workdir == WORKSPACE || !Path::new(workdir).starts_with(WORKSPACE)
}
