//! The one option of the commands that work on a workspace's history, and start no VM.

use std::error::Error;
use std::path::PathBuf;

use crate::config::Config;
use crate::journal::Store;
use crate::settings::find_workspace;
use crate::user::User;

#[derive(clap::Args)]
pub struct Workspace {
    /// The project's folder [default: here]
    #[arg(long, value_name = "DIR")]
    workspace: Option<PathBuf>,
}

impl Workspace {
    /// Canonical.
    pub fn find(self, user: &User) -> Result<PathBuf, Box<dyn Error>> {
        let configured = Config::load(&user.config_file(), &user.home)?.workspace;
        Ok(find_workspace(self.workspace.or(configured).as_deref())?)
    }

    pub fn store(self, user: &User) -> Result<Store, Box<dyn Error>> {
        Ok(Store::of(user, &self.find(user)?))
    }
}
