//! `vmtool self-test`: checks that this host's machine works, and measures its speed.
//!
//! It uses vmtool as a client does, through processes of their own, so the figures are those that a user meets.

mod checks;
mod figures;
mod report;
mod test_bed;

use clap::ValueEnum;
use vmtool_base::user::User;
use vmtool_base::{shutdown, text};
use vmtool_sandbox::vm::machine;
use vmtool_settings::config::{self, Backend, Size};
use vmtool_settings::{Options, Settings, VmSize};
use vmtool_store::CachePolicy;
use vmtool_store::kernel::Kernel;

use super::{Exit, print, print_notice};
use report::Report;
use test_bed::{Outcome, Start, TestBed};

/// The checks and the workloads need this much.
const MIN_MEMORY: Size = Size::from_mib(1024);

#[derive(clap::Args)]
#[command(
    after_help = "It works in a temporary folder in TMPDIR, or else in /var/tmp. Of your config it uses only the \
    backend, the CPUs and the memory.\n\nThe exit code is 0 if every check passes, and 1 if one fails."
)]
pub struct SelfTestArguments {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// How many times each workload runs. A figure is the median
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,
    /// The machine to test [default: auto]
    #[arg(long)]
    backend: Option<Backend>,
    /// The number of virtual CPUs
    #[arg(long, value_name = "N", value_parser = config::parse_cpus)]
    cpus: Option<u8>,
    /// The VM's memory. Less than 1G counts as 1G
    #[arg(long, value_name = "SIZE", value_parser = config::parse_memory)]
    memory: Option<Size>,
}

impl SelfTestArguments {
    fn machine_options(&self) -> Result<Options, String> {
        let backend = self.backend.and_then(|backend| backend.to_possible_value());
        let flags = [
            backend.map(|backend| format!("--backend={}", backend.get_name())),
            self.cpus.map(|cpus| format!("--cpus={cpus}")),
            self.memory.map(|memory| format!("--memory={memory}")),
        ];
        Options::from_arguments(&flags.into_iter().flatten().collect::<Vec<_>>())
    }
}

pub fn run(arguments: SelfTestArguments, user: User) -> Exit {
    let settings = Settings::resolve_base(&arguments.machine_options()?, user)?;
    let machine = machine::choose(&settings, &print_notice)?;
    let kernel = Kernel::obtain(&settings, CachePolicy::Reuse, &print_notice)?;
    let size = machine::size(&settings, &machine);
    let size = VmSize { memory: size.memory.max(MIN_MEMORY), ..size };
    let mut report = Report::new(machine::name(&machine), kernel.name, size);

    // A signal must not leave the temporary folder behind.
    let _deferral = shutdown::defer_signals()?;
    let bed = TestBed::new(settings.user(), report.machine, size)?;
    print_notice(&format!("testing the {} machine, which takes a minute or more", report.machine));
    let outcome = test(&bed, arguments.rounds.into(), &mut report);
    shutdown::check()?;
    report.add_check("measurements", "Every workload runs", outcome);

    let output =
        if arguments.json { text::escape_in_json(&serde_json::to_string(&report)?) } else { report.to_string() };
    print(&output)?;
    Ok(u8::from(!report.passed))
}

/// Adds the checks and the figures to `report`. A failed check does not stop the others.
fn test(bed: &TestBed, rounds: usize, report: &mut Report) -> Outcome<()> {
    let (booted, guest) = match bed.make_snapshot().and_then(|()| bed.serve(Start::Default)) {
        Ok(guest) => (Ok(()), Some(guest)),
        Err(error) => (Err(error), None),
    };
    report.add_check("boot", "The VM starts, and its probes find no leak", booted);
    let guest = guest.ok_or("there is no VM to run them in")?;
    for (name, title, check) in checks::DEVICES {
        report.add_check(name, title, check(bed, &guest));
    }
    let measured = figures::measure(bed, &guest, rounds, report);
    // The guest loads this driver late, so the wait for it is shortest here.
    report.add_check("balloon", "Freed memory goes back to the host", checks::balloon(&guest));
    measured
}
