//! `--image` and `vmtool image`.

mod files;
mod guest;
pub mod registry;
mod slow;
mod trust;

use serde_json::Value;
use vmtool_tests::{Outcome, Project, run, setting};

const CACHE: &str = "$XDG_CACHE_HOME/vmtool/images/1";

/// Returns a project with an empty image cache, and with the OCI layout from `tests/images/make` at `~/layout`.
pub fn project() -> Project {
    let mut project = Project::default();
    project.env.insert("XDG_CACHE_HOME".into(), project.outside("cache").display().to_string());
    project.host(&format!(
        "mkdir -p $XDG_CACHE_HOME/vmtool; ln -s {}/vmtool/kernel $XDG_CACHE_HOME/vmtool; cp -r {}/layout ~; chmod -R u+w ~",
        setting("VMTOOL_TEST_CACHE"),
        setting("VMTOOL_TEST_IMAGES")
    ));
    project
}

fn in_home(project: &Project, name: &str) -> String {
    project.outside("home").join(name).display().to_string()
}

/// Runs `vmtool image`.
fn image(project: &Project, arguments: &[&str]) -> Outcome {
    run(project.vmtool(&["image"]).args(arguments))
}

fn list_images(project: &Project) -> Vec<Value> {
    serde_json::from_str(&image(project, &["list", "--json"]).ok()).unwrap()
}

/// Returns the extensions of the files in the cache, sorted, on one line.
fn cached_files(project: &Project) -> String {
    project.host(&format!("ls {CACHE} | cut -d. -f2 | sort | xargs"))
}

/// Returns the id of an image in the layout, which is its config's digest, as skopeo reads it.
fn image_id(project: &Project, tag: &str) -> String {
    let manifest: Value =
        serde_json::from_str(&project.host(&format!("skopeo inspect --raw oci:$HOME/layout:{tag}"))).unwrap();
    manifest["config"]["digest"].as_str().unwrap().to_owned()
}
