//! What the self-test has found, as JSON for programs and as text for people.

use std::fmt;

use serde::Serialize;
use vmtool_base::text;
use vmtool_settings::VmSize;

use super::test_bed::Outcome;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    version: &'static str,
    pub passed: bool,
    pub machine: &'static str,
    /// Whether the guest's processor is emulated, by the qemu machine or by whatever runs this host.
    emulated: bool,
    /// Whether this host is itself a VM.
    nested: bool,
    processor: String,
    kernel: String,
    cpus: u8,
    memory_bytes: u64,
    checks: Vec<Check>,
    figures: Vec<Figure>,
}

#[derive(Serialize)]
struct Check {
    name: &'static str,
    title: &'static str,
    /// Why it has failed. It is `None` if it has passed.
    problem: Option<String>,
}

#[derive(Serialize)]
struct Figure {
    name: &'static str,
    title: &'static str,
    value: f64,
    unit: Unit,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Unit {
    Milliseconds,
    Count,
    Ratio,
}

impl Report {
    pub fn new(machine: &'static str, kernel: String, size: VmSize) -> Self {
        Self::on_host(&std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default(), machine, kernel, size)
    }

    fn on_host(cpuinfo: &str, machine: &'static str, kernel: String, size: VmSize) -> Self {
        let field = |name| cpuinfo.lines().find_map(|line| Some(line.strip_prefix(name)?.split_once(':')?.1.trim()));
        let processor = field("model name").unwrap_or("an unknown processor");
        Self {
            version: env!("CARGO_PKG_VERSION"),
            passed: true,
            machine,
            emulated: machine != "kvm" || processor.contains("QEMU TCG"),
            nested: field("flags").is_some_and(|flags| flags.split(' ').any(|flag| flag == "hypervisor")),
            processor: processor.to_owned(),
            kernel,
            cpus: size.cpus,
            memory_bytes: size.memory.bytes(),
            checks: Vec::new(),
            figures: Vec::new(),
        }
    }

    pub fn add_check(&mut self, name: &'static str, title: &'static str, outcome: Outcome<()>) {
        self.passed &= outcome.is_ok();
        self.checks.push(Check { name, title, problem: outcome.err().map(|error| text::describe(&*error)) });
    }

    pub fn add_figure(&mut self, name: &'static str, title: &'static str, value: f64, unit: Unit) {
        self.figures.push(Figure { name, title, value: (value * 1000.0).round() / 1000.0, unit });
    }

    fn conditions(&self) -> &'static str {
        match (self.emulated, self.nested) {
            (true, _) => "under emulation, so they say little about hardware virtualisation",
            (false, true) => "on nested virtualisation, since this host is itself a VM",
            (false, false) => "on hardware virtualisation",
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { version, machine, cpus, .. } = self;
        writeln!(out, "vmtool {version}, the {machine} machine, on {}", text::one_line(&self.processor))?;
        let memory_mib = self.memory_bytes >> 20;
        writeln!(out, "Guest: kernel {}, {cpus} vCPU, {memory_mib} MiB\n", text::one_line(&self.kernel))?;
        for Check { title, problem, .. } in &self.checks {
            match problem {
                None => writeln!(out, "ok      {title}")?,
                Some(problem) => {
                    writeln!(out, "FAILED  {title}: {}", text::printable(problem).replace('\n', "\n        "))?
                }
            }
        }
        if !self.figures.is_empty() {
            writeln!(out, "\nThese figures were taken {}.\n", self.conditions())?;
        }
        for Figure { title, value, unit, .. } in &self.figures {
            let decimals = if *value < 10.0 { 2 } else { 0 };
            let unit = match unit {
                Unit::Milliseconds => " ms",
                Unit::Count => "",
                Unit::Ratio => " times as long",
            };
            writeln!(out, "{title:<50}{value:>9.decimals$}{unit}")?;
        }
        write!(out, "\n{}", if self.passed { "Every check has passed." } else { "A check has failed." })
    }
}

#[cfg(test)]
mod tests {
    use vmtool_settings::config::Size;

    use super::*;

    fn report(machine: &'static str, model: &str, flags: &str) -> Report {
        let size = VmSize { cpus: 1, memory: Size::from_mib(1024) };
        Report::on_host(
            &format!("model\t: 1\nmodel name\t: {model}\nflags\t\t: {flags}\n"),
            machine,
            "6.1".into(),
            size,
        )
    }

    #[test]
    fn only_kvm_on_a_real_processor_counts_as_hardware() {
        assert!(report("kvm", "Xeon", "fpu vmx").conditions().starts_with("on hardware"));
        assert!(report("kvm", "Xeon", "vmx hypervisor").conditions().starts_with("on nested"));
        assert!(
            report("kvm", "QEMU TCG CPU version 2.5+", "svm hypervisor").conditions().starts_with("under emulation")
        );
        assert!(report("qemu", "Xeon", "fpu vmx").conditions().starts_with("under emulation"));
    }

    #[test]
    fn one_failed_check_fails_the_report_and_its_text_stays_text() {
        let mut report = report("kvm", "Xeon", "vmx");
        report.add_check("disk", "The disk works", Err("the guest said \x1b[2J".into()));
        report.add_check("clock", "The clock works", Ok(()));
        let shown = report.to_string();
        assert!(!report.passed && shown.contains("FAILED  The disk works: the guest") && !shown.contains('\x1b'));
    }
}
