//! `vmtool disk`.

use vmtool_base::text::{self, mebibytes};
use vmtool_base::user::User;
use vmtool_settings::config::DiskName;
use vmtool_store::kept::{Listing, Store};

use super::{Exit, agrees, print};

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the kept disks
    #[command(visible_alias = "ls")]
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Delete a disk with all that it holds; the next --keep of that name starts afresh
    Reset {
        /// The disk
        name: DiskName,
        /// Do not ask
        #[arg(long)]
        yes: bool,
    },
}

pub fn run(command: Command, user: &User) -> Exit {
    let store = Store::of(user);
    match command {
        Command::List { json: true } => print(&serde_json::to_string_pretty(&store.list())?)?,
        Command::List { json: false } => print(&render(&store.list()))?,
        Command::Reset { name, yes } => {
            let disk = store.hold_for_reset(&name)?;
            let question = format!("Delete the disk {name}, with its logins, caches and installed packages?");
            if !yes && !agrees(&question, "make sure that nothing on it is needed")? {
                return Ok(1);
            }
            store.delete(&name, disk)?;
            print(&format!("Deleted the disk {name}."))?;
        }
    }
    Ok(0)
}

fn render(disks: &[Listing]) -> String {
    if disks.is_empty() {
        return "No disk is kept; --keep NAME makes one.".to_owned();
    }
    let row = |disk: &Listing| {
        let root = disk.root.as_ref().map_or("unknown", |root| &root.name);
        let used = format!(
            "{} of {}",
            mebibytes(disk.used_bytes),
            vmtool_settings::config::Size::from_mib(disk.size_bytes >> 20)
        );
        [disk.name.clone(), root.to_owned(), used, if disk.in_use { "yes" } else { "no" }.to_owned()]
    };
    text::table(
        &[["DISK", "MADE ON", "TAKES", "IN USE"].map(String::from)]
            .into_iter()
            .chain(disks.iter().map(row))
            .collect::<Vec<_>>(),
    )
}
