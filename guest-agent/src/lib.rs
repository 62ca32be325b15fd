//! PID 1 of the guest: it builds the root, reaps processes and executes the host's calls.
//!
//! Nothing here protects the host, which trusts the agent no more than the rest of the guest.

mod account;
mod boot;
mod clock;
mod copy_in;
mod list_ahead;
mod memory;
mod modules;
mod own_folders;
mod ports;
mod probe;
mod process;
mod refresh;
mod service;
mod sys;
pub mod tools;

use std::error::Error;
use std::time::Duration;

use vmtool_protocol::guest::AgentServer;
use vmtool_protocol::server::{self, Outbox};
use vmtool_protocol::setup::CONTROL_PORT;

use account::Account;

/// Runs the guest until the host goes away, then powers it off. A failure is told on the console.
pub fn run() -> ! {
    if let Err(error) = boot_and_serve() {
        eprintln!("vmtool agent: {error}");
    }
    boot::power_off()
}

fn boot_and_serve() -> Result<(), Box<dyn Error>> {
    let (setup, disks) = boot::boot()?;
    let account = Account::of(&setup);
    sys::set_home(&setup.user.home);
    // The runtime's own thread stays root. Its blocking threads run the tools, so they become the user.
    let for_tools = account.clone();
    let become_user = move || for_tools.assume().expect("root can take any id");
    let mut builder = tokio::runtime::Builder::new_current_thread();
    // A model takes longer between two calls than a thread is kept by default.
    let runtime = builder.enable_all().on_thread_start(become_user).thread_keep_alive(Duration::MAX).build()?;
    let served = runtime.block_on(async {
        let service = service::Service::new(setup, disks, account)?;
        let (reader, writer) = sys::connect_to_host(CONTROL_PORT)?.into_split();
        server::serve(service.into_rpc(), reader, Outbox::start(writer).0).await;
        Ok(())
    });
    runtime.shutdown_background();
    served
}
