//! Where the guest's kernel comes from: `setup --kernel`, and the kernel beside the binary.

use serde_json::Value;
use vmtool_tests::{Project, run, setting};

use crate::host_faults::project_with_own_kernel;

/// Returns a project whose workspace has a copy of the stock kernel and its modules in `given`, and that kernel's release.
fn project_with_a_kernel_to_give() -> (Project, String) {
    let project = project_with_own_kernel();
    project.host("cp -r $XDG_CACHE_HOME/vmtool/kernel/stock given");
    let manifest: Value = serde_json::from_str(&project.read("given/kernel.json")).unwrap();
    (project, manifest["name"].as_str().unwrap().to_owned())
}

fn cached_kernels(project: &Project) -> String {
    project.host("ls $XDG_CACHE_HOME/vmtool/kernel")
}

#[test]
fn a_chosen_kernel_is_used_until_the_default_is_restored() {
    let (project, release) = project_with_a_kernel_to_give();
    // The name of the builder in its banner tells this kernel from the stock one.
    project.host(r"LC_ALL=C sed -i -E 's/(%s version %s \().../\1own/g' given/vmlinux");
    assert!(project.run_vmtool("setup --kernel given/vmlinux --modules given").ok().contains("/custom)"));
    project.host("rm -r given");
    assert!(project.exec(&[], "cat /proc/version").ok().contains(&format!("{release} (own")));

    project.run_vmtool("setup --force").refused("--default-kernel");
    project.host("truncate -s 1M $XDG_CACHE_HOME/vmtool/kernel/custom/vmlinux");
    project.exec(&[], "true").refused("the kernel that you chose is damaged");
    assert!(project.run_vmtool("setup --default-kernel").ok().contains("/stock)"));
    assert_eq!(cached_kernels(&project), "stock\n");
}

#[test]
fn a_kernel_without_its_modules_is_refused_with_the_drivers_that_it_lacks() {
    let (project, _) = project_with_a_kernel_to_give();
    project.host("mkdir none");
    project.run_vmtool("setup --kernel given/vmlinux --modules none").refused("CONFIG_VIRTIO_VSOCKETS");
    project.run_vmtool("setup --kernel given/vmlinux --modules missing").refused("cannot read the modules in missing");
    project.run_vmtool("setup --kernel given/kernel.json").refused("it is not a whole x86 bzImage or vmlinux");
    assert_eq!(cached_kernels(&project), "stock\n");
}

#[test]
fn a_broken_kernel_beside_the_binary_is_named() {
    let project = project_with_own_kernel();
    project.host(&format!("install -D {} ../prefix/bin/vmtool", setting("VMTOOL_BIN")));
    project.write("../prefix/lib/vmtool/tuned.bzImage", "broken");
    let binary = project.outside("prefix/bin/vmtool");
    run(project.command(binary.to_str().unwrap()).arg("setup")).refused("tuned.bzImage that came with vmtool");
}

mod slow {
    use super::*;

    #[test]
    fn a_kernel_that_cannot_run_a_command_is_not_taken() {
        let (project, _) = project_with_a_kernel_to_give();
        project.host("truncate -s 1K given/vmw_vsock_virtio_transport.ko");
        let outcome = project.run_vmtool("setup --kernel given/bzImage --modules given");
        assert!(outcome.stderr.contains("load vmw_vsock_virtio_transport.ko"), "{outcome:?}");
        outcome.refused("it could not run a command");
        assert_eq!(cached_kernels(&project), "stock\n");
    }

    #[test]
    fn a_guest_cannot_plant_a_kernel_beside_a_binary_in_its_workspace() {
        let project = Project::default();
        project.host(&format!("install -D {} bin/vmtool", setting("VMTOOL_BIN")));
        let binary = project.workspace.join("bin/vmtool");
        let plant = "mkdir -p lib/vmtool; echo x > lib/vmtool/other; echo x > lib/vmtool/tuned.bzImage; ls lib/vmtool";
        assert_eq!(
            run(project.command(binary.to_str().unwrap()).args(["exec", "--", "sh", "-c", plant])).ok(),
            "other\n"
        );
    }
}
