//! The agent, which is PID 1 of the guest. It builds the root file system, reaps processes and runs the host's calls.
//!
//! Nothing here protects the host, which trusts the agent no more than the rest of the guest.

mod account;
mod account_files;
mod boot;
mod call_result;
mod calls;
mod clock;
pub mod containers;
mod copy_in;
mod files;
mod guest_folders;
mod host_services;
mod kernel_modules;
mod list_ahead;
mod memory;
pub mod modprobe;
mod mutex;
mod ports;
mod probe;
mod process;
mod refresh;
mod scratch_trim;
mod service;
pub mod sudo;
mod sys;
mod tool_stream;
pub mod tools;
mod worktrees;

use std::error::Error;
use std::time::Duration;

use vmtool_protocol::guest::AgentServer;
use vmtool_protocol::server::{self, Outbox};
use vmtool_protocol::socket::into_tokio;

use account::Account;

/// Boots the guest, serves the host until it disconnects, and then powers off. An error is printed on the console.
pub fn run() -> ! {
    if let Err(error) = boot_and_serve() {
        eprintln!("vmtool agent: {error}");
    }
    boot::power_off()
}

fn boot_and_serve() -> Result<(), Box<dyn Error>> {
    let (booted, control) = boot::boot()?;
    let account = Account::from_setup(&booted.setup);
    sys::set_home(&booted.setup.user.home);
    // The runtime's main thread stays root. Its blocking threads run the file tools, so they switch to the user.
    let tool_account = account.clone();
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .on_thread_start(move || tool_account.switch_current_thread().expect("root can take any id"))
        // By default an idle thread exits sooner than a model makes its next call, which would then have to start one.
        .thread_keep_alive(Duration::MAX)
        .build()?;
    let served = runtime.block_on(async {
        let service = service::Service::new(booted, account)?;
        let (reader, writer) = into_tokio(control)?.into_split();
        server::serve(service.into_rpc(), reader, Outbox::start(writer).0).await;
        Ok(())
    });
    runtime.shutdown_background();
    served
}
