//! The `--workspace` option of the commands that start no VM, such as `log` and `undo`.

use std::error::Error;
use std::path::PathBuf;

use vmtool_base::user::User;
use vmtool_settings::config::Config;
use vmtool_settings::find_workspace;
use vmtool_store::journal::JournalStore;

#[derive(clap::Args)]
pub struct WorkspaceArgument {
    /// The project's folder [default: the current folder; log, diff and undo also search the folders above it]
    #[arg(long, value_name = "DIR")]
    workspace: Option<PathBuf>,
}

impl WorkspaceArgument {
    /// Returns the canonical path of the workspace.
    pub fn find(self, user: &User) -> Result<PathBuf, Box<dyn Error>> {
        Ok(find_workspace(self.named(user)?.as_deref())?)
    }

    /// Returns the workspace's journal. A folder that was named is taken as it is. Otherwise the search goes upwards
    /// from the current folder, as git's does, to the first one in which a session has worked.
    pub fn store(self, user: &User) -> Result<JournalStore, Box<dyn Error>> {
        let named = self.named(user)?;
        let start = find_workspace(named.as_deref())?;
        if named.is_none()
            && let Some(store) =
                start.ancestors().map(|folder| JournalStore::of(user, folder)).find(JournalStore::is_known)
        {
            return Ok(store);
        }
        Ok(JournalStore::of(user, &start))
    }

    /// Returns the folder that the flag or the config names.
    fn named(self, user: &User) -> Result<Option<PathBuf>, Box<dyn Error>> {
        Ok(self.workspace.or(Config::load(&user.config_file(), &user.home)?.workspace))
    }
}
