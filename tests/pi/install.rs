//! `vmtool pi`, `vmtool install-extension`, and two copies of the extension at once.

use serde_json::json;
use vmtool_tests::{Project, run, setting};

use crate::driver::{Pi, assert_fails, ok, project, set_pi_settings, source};

/// Returns a project in which `VMTOOL_BIN` is not set, as it is not for most users.
fn project_without_binary_variable() -> Project {
    let mut project = project();
    project.env.remove("VMTOOL_BIN");
    project
}

#[test]
fn vmtool_pi_passes_options_to_vmtool_and_the_rest_to_pi() {
    let project = project_without_binary_variable();
    project.write("inner/marker", "inner\n");
    let args = ["pi", "--workspace", "inner", "--env", "GIVEN=yes", "--model", "mock/blind"];
    let mut pi = Pi::start(&project, &setting("VMTOOL_BIN"), &args);
    assert_eq!(ok(pi.read("marker")), "inner\n");
    pi.guest_boot_id();
    assert_eq!(ok(pi.bash("echo $GIVEN $PI_MODEL")), "yes blind\n");
    pi.quit();
}

fn project_with_installed_extension() -> Project {
    let project = project_without_binary_variable();
    // Installing twice must do no harm.
    for _ in 0..2 {
        run(&mut project.vmtool(&["install-extension"])).ok();
    }
    project
}

/// Checks that commands run in a VM before and after a switch of sessions, and that only one `vmtool serve` runs.
fn assert_sandboxed_once(mut pi: Pi) {
    pi.guest_boot_id();
    pi.rpc(json!({"type": "new_session"}));
    pi.guest_boot_id();
    pi.serve_pid();
    pi.quit();
}

#[test]
fn an_installed_extension_sandboxes_plain_pi() {
    let project = project_with_installed_extension();
    assert_sandboxed_once(Pi::plain(&project, &[]));
}

#[test]
fn an_installed_extension_works_beside_another_copy() {
    let mut project = project_with_installed_extension();
    project.env.insert("VMTOOL_BIN".into(), setting("VMTOOL_BIN"));
    assert_sandboxed_once(Pi::sandboxed(&project, &[]));
}

#[test]
fn a_second_copy_takes_over_when_the_project_drops_the_first() {
    let mut project = project();
    project.env.insert("VMTOOL_BIN".into(), source("tests/pi/fake-serve.mjs"));
    let [first, second] = ["first", "second"].map(|name| project.outside(name));
    for copy in [&first, &second] {
        project.host(&format!("mkdir {0}; cd {1}; cp -r package.json src {0}", copy.display(), source("extension")));
    }
    set_pi_settings(&project, json!({"packages": [first], "defaultProjectTrust": "always"}));
    project.write(".pi/settings.json", json!({"packages": [{"source": first, "extensions": []}, second]}).to_string());
    let mut pi = Pi::plain(&project, &[]);
    assert!(ok(pi.read("exposed")).contains("README.md"));
    assert_fails(pi.bang("true"), "malformed reply");
    pi.quit();
}

mod slow {
    use super::*;

    #[test]
    fn an_installed_extension_works_when_vmtool_pi_forces_it_on() {
        let project = project_with_installed_extension();
        assert_sandboxed_once(Pi::start(&project, &setting("VMTOOL_BIN"), &["pi"]));
    }

    #[test]
    fn a_session_in_an_image_leaves_its_kept_disk_to_the_next() {
        let project = project_without_binary_variable();
        let image = setting("VMTOOL_TEST_IMAGES") + "/layout:layered";
        project.configure(&format!("[projects.{:?}]\nkeep = 'pi'", project.workspace));
        for expected in ["greetings\n", "greetings\ngreetings\n"] {
            let mut pi = Pi::start(&project, &setting("VMTOOL_BIN"), &["pi", "--image", &image, "--guest-dir", "own"]);
            assert_eq!(ok(pi.bash("greet >> ~/log; greet >> own/log; cmp ~/log own/log && cat ~/log")), expected);
            pi.quit();
        }
        assert_eq!(project.host("ls own"), "");
    }
}
