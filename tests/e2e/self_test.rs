//! `vmtool self-test`.

use serde_json::Value;
use vmtool_tests::{Project, setting};

#[test]
fn a_folder_that_cannot_be_written_is_named() {
    let mut project = Project::default();
    project.env.insert("TMPDIR".into(), "/usr".into());
    project.run_vmtool("self-test").refused("cannot make a folder in /usr");
}

mod slow {
    use super::*;

    #[test]
    fn every_check_passes_and_every_figure_is_measured_whatever_the_users_config_forbids() {
        let project = Project::default();
        project.configure("read-only = true");
        let report: Value = serde_json::from_str(&project.run_vmtool("self-test --json --rounds 1").ok()).unwrap();
        let machine = setting("VMTOOL_TEST_BACKEND");
        assert_eq!((&report["passed"], &report["machine"]), (&true.into(), &machine.as_str().into()));
        assert_eq!(report["emulated"], machine == "qemu" || project.read("/proc/cpuinfo").contains("QEMU TCG"));

        let list = |key: &str| report[key].as_array().unwrap().iter();
        let names = |key| list(key).map(|item| item["name"].as_str().unwrap()).collect::<Vec<_>>().join(" ");
        assert_eq!(
            names("checks"),
            "boot processors clock files vsock disk network entropy clones balloon measurements"
        );
        let exits = if machine == "kvm" { " exitsFromSnapshot exitsCold exitsPerRequest" } else { "" };
        let others = "untar warmGrep delete stat statBesideFsync roundTrip write edit read ls bash";
        assert_eq!(names("figures"), format!("startFromSnapshot startCold{exits} {others}"));
        assert!(list("figures").all(|figure| figure["unit"] == "count" || figure["value"].as_f64().unwrap() > 0.0));

        assert_eq!(project.leftovers(), "");
        assert_eq!(project.host("ls -A; test ! -e ~/.local/state/vmtool/log"), "");
    }

    #[test]
    fn a_vm_that_leaks_fails_it() {
        let mut project = Project::default();
        project.env.insert("VMTOOL_SABOTAGE_PROBE".into(), "print".into());
        let outcome = project.run_vmtool("self-test");
        assert!(outcome.code == Some(1) && outcome.stdout.contains("FAILED  The VM starts"), "{outcome:?}");
        assert_eq!(project.leftovers(), "");
    }
}
