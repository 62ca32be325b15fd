//! `vmtool disk`.

use vmtool_base::text::{self, mebibytes};
use vmtool_base::user::User;
use vmtool_settings::config::{DiskName, Size};
use vmtool_store::kept::{KeptDiskInfo, KeptDiskStore};

use super::{Exit, confirm, print};

#[derive(clap::Subcommand)]
pub enum DiskCommand {
    /// List the kept disks
    #[command(visible_alias = "ls")]
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Delete a disk and everything on it. The next --keep with that name starts with an empty disk
    Reset {
        /// The disk's name, as given to --keep
        name: DiskName,
        /// Do not ask for confirmation
        #[arg(long)]
        yes: bool,
    },
}

pub fn run(command: DiskCommand, user: &User) -> Exit {
    let store = KeptDiskStore::of(user);
    match command {
        DiskCommand::List { json: true } => print(&serde_json::to_string_pretty(&store.list())?)?,
        DiskCommand::List { json: false } => print(&render(&store.list()))?,
        DiskCommand::Reset { name, yes } => {
            let disk = store.lock_for_deletion(&name)?;
            let question = format!("Delete the disk {name}, with its logins, caches and installed packages?");
            if !yes && !confirm(&question, "make sure that nothing on it is needed")? {
                return Ok(1);
            }
            store.delete(&name, disk)?;
            print(&format!("Deleted the disk {name}."))?;
        }
    }
    Ok(0)
}

fn render(disks: &[KeptDiskInfo]) -> String {
    if disks.is_empty() {
        return "There are no kept disks; --keep NAME creates one.".to_owned();
    }
    let row = |disk: &KeptDiskInfo| {
        let root = disk.root.as_ref().map_or("unknown", |root| &root.name);
        let used = format!("{} of {}", mebibytes(disk.used_bytes), Size::from_mib(disk.size_bytes >> 20));
        [disk.name.clone(), root.to_owned(), used, if disk.in_use { "yes" } else { "no" }.to_owned()]
    };
    let mut rows = vec![["DISK", "SYSTEM", "USED", "IN USE"].map(String::from)];
    rows.extend(disks.iter().map(row));
    text::table(&rows)
}
