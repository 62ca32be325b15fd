//! `vmtool gc`.

use vmtool_base::text::{self, mebibytes};
use vmtool_base::user::User;
use vmtool_share_fs::journal::Limits;
use vmtool_store::fork::ForkStore;
use vmtool_store::journal::JournalStore;
use vmtool_store::snapshot::SnapshotStore;

use super::workspace::WorkspaceArgument;
use super::{Exit, print};

#[derive(clap::Args)]
pub struct GcArguments {
    /// Delete this workspace's whole undo journal, so that none of its calls so far can be undone. Forks and held
    /// changes stay
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    workspace: WorkspaceArgument,
}

pub fn run(GcArguments { all, workspace }: GcArguments, user: User) -> Exit {
    let store = JournalStore::of(&user, &workspace.find(&user)?);
    let limits = vmtool_settings::undo_config(&store.workspace, &user)?.limits();
    let own = store.trim(if all { Limits { max_bytes: 0, ..limits } } else { limits })?;
    let others = store.trim_others();
    let freed_from_pulls = vmtool_store::image::ImageStore::of(&user).sweep()?;
    let snapshots = SnapshotStore::of(&user);
    let freed_from_cache = freed_from_pulls + vmtool_store::disk::remove_templates(&user) + snapshots.sweep();
    let freed = own.freed_bytes + others.freed_bytes + freed_from_cache + ForkStore::sweep_all(&user);
    let [freed, here, elsewhere] = [freed, own.kept_bytes, others.kept_bytes].map(mebibytes);
    let hint = match (own.kept_bytes, all) {
        (0, _) => "",
        (_, true) => " The rest of this workspace's journal is in use by a live session.",
        (_, false) => " 'vmtool gc --all' deletes this workspace's journal.",
    };
    print(&format!("Freed {freed}. Undo journals keep {here} for this workspace, and {elsewhere} for others.{hint}"))?;
    if let kept @ 1.. = snapshots.size() {
        print(&format!("Snapshots that were used in the last day keep {}.", mebibytes(kept)))?;
    }
    for forks in ForkStore::all(&user).into_iter().filter(|forks| !forks.workspace.exists()) {
        let folder = text::one_line(&forks.workspace.to_string_lossy());
        print(&format!(
            "{folder} is gone, but its forks are kept. 'vmtool fork list' and 'rm' reach them with --workspace."
        ))?;
    }
    Ok(0)
}
