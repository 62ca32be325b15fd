//! `vmtool fork`.

mod diff;
mod merge;

use std::error::Error;

use vmtool_base::text;
use vmtool_base::user::User;
use vmtool_store::fork::{ForkError, ForkName, ForkStore};

use super::review::{self, MAX_LINES};
use super::workspace::WorkspaceArgument;
use super::{Exit, confirm, print, print_notice};
use crate::reports::forks::{self, ListedFork};

/// The exit code if the user declines.
const NOT_DONE: u8 = 1;

#[derive(clap::Subcommand)]
pub enum ForkCommand {
    /// List the workspace's forks
    #[command(visible_alias = "ls")]
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        workspace: WorkspaceArgument,
    },
    /// Create a fork of the workspace, or a copy of another fork
    New {
        /// The new fork's name
        name: ForkName,
        /// Start with the changes that this fork has now
        #[arg(long, value_name = "OTHER")]
        from: Option<ForkName>,
        #[command(flatten)]
        workspace: WorkspaceArgument,
    },
    /// Show a fork's unmerged changes, line by line
    Diff(diff::DiffArguments),
    /// Bring a fork's changes to the workspace, and its commits as branches
    Merge(merge::MergeArguments),
    /// Delete a fork, with all in it that has not been merged
    #[command(after_help = "The exit code is 1 if you decline.")]
    Rm {
        /// The fork's name
        name: ForkName,
        /// Do not ask for confirmation
        #[arg(long)]
        yes: bool,
        #[command(flatten)]
        workspace: WorkspaceArgument,
    },
}

pub fn run(command: ForkCommand, user: User) -> Exit {
    match command {
        ForkCommand::List { json, workspace } => list(&workspace.forks(&user, None)?, json),
        ForkCommand::New { name, from, workspace } => create(&name, from.as_ref(), workspace, &user),
        ForkCommand::Diff(arguments) => diff::run(arguments, user),
        ForkCommand::Merge(arguments) => merge::run(arguments, user),
        ForkCommand::Rm { name, yes, workspace } => remove(&workspace.forks(&user, Some(&name))?, &name, yes, &user),
    }
}

fn list(store: &ForkStore, json: bool) -> Exit {
    let mut forks = Vec::new();
    let mut is_complete = true;
    for fork in store.list()? {
        match fork.and_then(|fork| ListedFork::of(fork, store)) {
            Ok(fork) => forks.push(fork),
            Err(ForkError::Missing(..)) => {}
            Err(error) => {
                print_notice(&text::describe(&error));
                is_complete = false;
            }
        }
    }
    if json {
        print(&serde_json::to_string_pretty(&forks)?)?;
    } else if !forks.is_empty() {
        let mut rows = vec![["FORK", "CREATED", "AT COMMIT", "USED", "IN USE"].map(String::from)];
        rows.extend(forks.iter().map(ListedFork::row));
        print(&text::table(&rows))?;
    } else if is_complete {
        let workspace = text::one_line(&store.workspace.to_string_lossy());
        print(&format!("There are no forks of {workspace}; --fork NAME creates one."))?;
    }
    Ok(0)
}

fn create(name: &ForkName, from: Option<&ForkName>, workspace: WorkspaceArgument, user: &User) -> Exit {
    match from {
        Some(other) => {
            let store = workspace.forks(user, Some(other))?;
            store.create(name, Some(&store.open(other)?))?;
        }
        None => drop(ForkStore::of(user, &workspace.find(user)?).create(name, None)?),
    }
    let origin = from.map(|other| format!(" from {other}")).unwrap_or_default();
    print(&format!("Created the fork {name}{origin}. To work in it: vmtool pi --fork {name}"))?;
    Ok(0)
}

fn remove(store: &ForkStore, name: &ForkName, is_confirmed: bool, user: &User) -> Exit {
    if store.is_in_use(name)? {
        return Err(ForkError::InUse(name.clone()).into());
    }
    let loss = match unmerged_work(store, name, user) {
        Ok(lines) if lines.is_empty() => None,
        Ok(lines) => Some(format!("The fork {name} has work that is not merged:\n  {}", lines.join("\n  "))),
        Err(error) => Some(format!("The fork {name} may have work that is not merged: {}", text::describe(&*error))),
    };
    if let Some(loss) = loss {
        print(&text::printable(&loss))?;
        if !is_confirmed && !confirm("Delete it for good?", &format!("review it with 'vmtool fork diff {name}'"))? {
            return Ok(NOT_DONE);
        }
    }
    store.remove(name)?;
    print(&format!("Removed the fork {name}."))?;
    Ok(0)
}

fn unmerged_work(store: &ForkStore, name: &ForkName, user: &User) -> Result<Vec<String>, Box<dyn Error>> {
    let fork = store.open(name)?;
    Ok(forks::unmerged_work(&fork, &review::settings_of(&fork.workspace, user.clone())?, MAX_LINES)?)
}
