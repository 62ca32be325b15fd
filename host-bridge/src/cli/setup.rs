//! `vmtool setup`.

use vmtool_base::user::User;
use vmtool_sandbox::vm::machine;
use vmtool_settings::{Options, Settings};
use vmtool_store::kernel::Kernel;
use vmtool_store::{CachePolicy, disk};

use super::{Exit, print, print_notice};

#[derive(clap::Args)]
pub struct SetupArguments {
    /// Find or download the kernel again, even if one is cached
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    options: Options,
}

pub fn run(arguments: SetupArguments, user: User) -> Exit {
    let settings = Settings::resolve_base(&arguments.options, user)?;
    let cache_policy = if arguments.force { CachePolicy::Refresh } else { CachePolicy::Reuse };
    let kernel = Kernel::obtain(&settings, cache_policy, &print_notice)?;
    print(&format!("kernel: {} (in {})", kernel.name, kernel.folder.display()))?;
    disk::find_mke2fs(&settings)?;
    print(&format!("machine: {}", machine::name(&machine::choose(&settings, &print_notice)?)))?;
    Ok(0)
}
