//! The `--workspace` and `--fork` options of the commands that start no VM, such as `log` and `undo`.

use std::error::Error;
use std::path::PathBuf;

use vmtool_base::user::{User, canonical_so_far};
use vmtool_settings::config::Config;
use vmtool_settings::{Options, Settings, find_workspace};
use vmtool_store::fork::{Fork, ForkName, ForkStore};
use vmtool_store::journal::JournalStore;

use super::link::{RemoteArguments, Target};

#[derive(clap::Args)]
pub struct WorkspaceArgument {
    /// The project's folder [default: the current folder; log, diff, undo, fork and held also search the folders above it]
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

    /// Returns the workspace's forks. Unless a folder was named, the search goes upwards from the current folder to the
    /// first one that has the fork `wanted`, or any fork if that is `None`. A named folder may have been deleted.
    pub fn forks(self, user: &User, wanted: Option<&ForkName>) -> Result<ForkStore, Box<dyn Error>> {
        let has_fork = |store: &ForkStore| {
            store.names().is_ok_and(|names| wanted.map_or(!names.is_empty(), |name| names.contains(name)))
        };
        let named = self.named(user)?;
        let found = match &named {
            Some(folder) => {
                Some(ForkStore::of(user, &canonical_so_far(&std::path::absolute(folder)?))).filter(has_fork)
            }
            None => find_workspace(None)?.ancestors().map(|folder| ForkStore::of(user, folder)).find(has_fork),
        };
        match found {
            Some(store) => Ok(store),
            None => Ok(ForkStore::of(user, &find_workspace(named.as_deref())?)),
        }
    }

    /// Opens a fork that exists, searching for its workspace as [`Self::forks`] does.
    pub fn fork(self, user: &User, name: &ForkName) -> Result<Fork, Box<dyn Error>> {
        Ok(self.forks(user, Some(name))?.open(name)?)
    }

    /// Returns the folder that the flag or the config names.
    fn named(self, user: &User) -> Result<Option<PathBuf>, Box<dyn Error>> {
        Ok(self.workspace.or(Config::load(&user.config_file(), &user.home)?.workspace))
    }
}

#[derive(clap::Args)]
pub struct HistoryArguments {
    #[command(flatten)]
    workspace: WorkspaceArgument,
    /// Use the calls that ran in this fork, instead of those that ran in the workspace itself
    #[arg(long, value_name = "NAME")]
    fork: Option<ForkName>,
    #[command(flatten)]
    pub remote: RemoteArguments,
}

impl HistoryArguments {
    /// Returns the arguments that choose the journal of the settings' workspace or fork.
    pub fn of(settings: &Settings) -> Self {
        let workspace = WorkspaceArgument { workspace: Some(settings.workspace().to_owned()) };
        Self { workspace, fork: settings.fork().cloned(), remote: RemoteArguments::default() }
    }

    /// Returns the chosen journal, and its fork if it has one. The fork cannot be removed until that is dropped.
    pub fn store(self, user: &User) -> Result<(JournalStore, Option<Fork>), Box<dyn Error>> {
        let Some(name) = self.fork else { return Ok((self.workspace.store(user)?, None)) };
        let fork = self.workspace.fork(user, &name)?;
        Ok((fork.journal(user), Some(fork)))
    }

    /// Returns the flags that choose the same journal again, each after a space, except for `--workspace`.
    pub fn typed(&self) -> Result<String, Box<dyn Error>> {
        Ok(self.fork.as_ref().map(|name| format!(" --fork {name}")).unwrap_or_default() + &self.remote.typed()?)
    }

    /// Returns the machine that the flags name. A project's default machine does not count by itself, because its downloads
    /// are in the local journal.
    pub fn target(self, user: User) -> Result<Target, Box<dyn Error>> {
        self.remote.target(Options::without_vm(self.workspace.workspace, self.fork), user)
    }
}
