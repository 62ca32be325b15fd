//! `vmtool setup`.

use vmtool_base::user::User;
use vmtool_sandbox::vm::machine;
use vmtool_settings::{Options, Settings};
use vmtool_store::disk;
use vmtool_store::kernel::Kernel;

use super::{Exit, print, tell};

#[derive(clap::Args)]
pub struct Arguments {
    /// Take the kernel afresh, even if one is cached
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    options: Options,
}

pub fn run(arguments: Arguments, user: User) -> Exit {
    let settings = Settings::resolve_base(&arguments.options, user)?;
    let kernel = Kernel::obtain(&settings, arguments.force, &tell)?;
    print(&format!("kernel: {} (in {})", kernel.name, kernel.folder.display()))?;
    disk::formatter(&settings)?;
    print(&format!("machine: {}", machine::name(&machine::choose(&settings)?)))?;
    Ok(0)
}
