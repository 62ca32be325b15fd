//! `vmtool gc`.

use vmtool_base::text::mebibytes;
use vmtool_base::user::User;
use vmtool_share_fs::journal::Limits;
use vmtool_store::journal::Store;

use super::workspace::Workspace;
use super::{Exit, print};

#[derive(clap::Args)]
pub struct Arguments {
    /// Drop all of this workspace's journal, so that none of its calls so far can be undone
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    workspace: Workspace,
}

pub fn run(Arguments { all, workspace }: Arguments, user: User) -> Exit {
    let store = Store::of(&user, &workspace.find(&user)?);
    let limits = vmtool_settings::undo_config(&store.workspace, &user)?.limits();
    let (freed, kept) = store.trim(if all { Limits { max_bytes: 0, ..limits } } else { limits })?;
    let (freed_elsewhere, kept_elsewhere) = store.trim_others();
    let of_pulls = vmtool_store::image::Store::of(&user).sweep()?;
    let [freed, here, elsewhere] = [freed + freed_elsewhere + of_pulls, kept, kept_elsewhere].map(mebibytes);
    let hint = match (kept, all) {
        (0, _) => "",
        (_, true) => " A live session is still writing what is left here.",
        (_, false) => " 'vmtool gc --all' drops this workspace's.",
    };
    print(&format!("Freed {freed}. Undo journals keep {here} for this workspace, and {elsewhere} for others.{hint}"))?;
    Ok(0)
}
