//! The one option of the commands that work on a workspace's history, and start no VM.

use std::error::Error;
use std::path::PathBuf;

use vmtool_base::user::User;
use vmtool_settings::config::Config;
use vmtool_settings::find_workspace;
use vmtool_store::journal::Store;

#[derive(clap::Args)]
pub struct Workspace {
    /// The project's folder [default: here; log, diff and undo also look in the folders above]
    #[arg(long, value_name = "DIR")]
    workspace: Option<PathBuf>,
}

impl Workspace {
    /// Canonical.
    pub fn find(self, user: &User) -> Result<PathBuf, Box<dyn Error>> {
        Ok(find_workspace(self.named(user)?.as_deref())?)
    }

    /// A folder that was named is taken as it is. From the current one, the search goes upwards, as git's does.
    pub fn store(self, user: &User) -> Result<Store, Box<dyn Error>> {
        let named = self.named(user)?;
        let start = find_workspace(named.as_deref())?;
        let above =
            start.ancestors().filter(|_| named.is_none()).map(|folder| Store::of(user, folder)).find(Store::is_known);
        Ok(above.unwrap_or_else(|| Store::of(user, &start)))
    }

    fn named(self, user: &User) -> Result<Option<PathBuf>, Box<dyn Error>> {
        Ok(self.workspace.or(Config::load(&user.config_file(), &user.home)?.workspace))
    }
}
