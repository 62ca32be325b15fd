//! Everyday work gives the same result with the VM as on the host alone. `tests/recipes/README.md` describes a recipe.

use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};

use serde_json::json;
use vmtool_tests::{Project, run, setting};

fn recipes_folder() -> String {
    setting("VMTOOL_TEST_SOURCE") + "/tests/recipes"
}

/// A new user, whose tools know a mock registry on loopback.
struct Run {
    project: Project,
    /// The recipe's functions, and those that it may use.
    script: String,
    registry: Child,
}

impl Run {
    fn new(name: &str) -> Self {
        let mut project = Project::default();
        project.use_own_cache_folder();
        project.env.remove("CARGO_HOME");
        project.env.insert("USER".into(), project.host("id -un").trim().to_owned());
        project.env.insert("VMTOOL_DEFAULT_WORKDIR".into(), "auto".into());
        project.host("mkdir ../registry; echo 127.0.0.1 localhost registry.test > ../hosts");

        let mut server = project.command("python3");
        server.args(["-u", "-m", "http.server", "--bind", "127.0.0.1", "--directory", "../registry", "0"]);
        let mut registry = server.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let greeting = BufReader::new(registry.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        let port = greeting.split(' ').skip_while(|word| *word != "port").nth(1).unwrap();
        project.env.insert("REGISTRY".into(), format!("http://registry.test:{port}"));
        project.configure(&format!("[network]\nmap-hosts = ['registry.test:{port}=127.0.0.1:{port}']"));
        project.host(&format!("cd ../registry; {}/make-registry", recipes_folder()));

        let read = |file: &str| project.read(format!("{}/{file}.sh", recipes_folder()));
        let script = format!("set -eo pipefail\n{}\n{}\n", read("common"), read(&format!("cases/{name}")));
        let run = Self { project, script, registry };
        run.on_host("configure_user; before");
        run
    }

    /// Runs a step in a namespace in which the registry's name leads to loopback.
    #[track_caller]
    fn on_host(&self, step: &str) -> String {
        let enter = "mount --bind ../hosts /etc/hosts; exec setpriv --inh-caps=-all --ambient-caps=-all bash -c \"$1\"";
        run(self.project.in_namespace(enter).arg(format!("{}{step}", self.script))).ok()
    }

    fn work_in_vm(&self) -> String {
        let mut session = self.project.serve(&[]);
        let id = session.begin("exec", json!({"command": format!("{}exec 2>/tmp/errors; work", self.script)}));
        let result = session.finish(id)["result"].clone();
        let output = session.output(id);
        assert!(
            result["exitCode"] == 0 && result["notes"] == json!([]),
            "{result}\n{output}{}",
            session.sh("cat /tmp/errors")
        );
        output
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        self.registry.kill().ok();
        self.registry.wait().ok();
    }
}

fn check(name: &str) {
    let with_vm = Run::new(name);
    let expected = if with_vm.script.contains("\nexpected() {") {
        with_vm.on_host("expected")
    } else {
        let native = Run::new(name);
        native.on_host("work") + &native.on_host("after")
    };
    assert!(!expected.is_empty(), "the recipe prints nothing to compare");
    assert_eq!(with_vm.work_in_vm() + &with_vm.on_host("after"), expected);
}

macro_rules! recipes {
    ($($name:ident)*) => {
        $(#[test]
        fn $name() {
            check(stringify!($name));
        })*

        #[test]
        fn every_recipe_has_a_test() {
            let files = std::fs::read_dir(recipes_folder() + "/cases").unwrap().count();
            assert_eq!(files, [$(stringify!($name)),*].len());
        }
    };
}

recipes! {
    admin_chores apt_local_package apt_repository bun_offline cargo_install cargo_offline cargo_test chromium_dom
    chromium_screenshot cmake_configure cmake_rebuild everyday_programs git_bisect git_habits git_submodule
    go_install go_offline husky_install make_incremental maven_offline npm_ci_offline npm_global npm_install npm_workspaces
    npx_offline pip_user pip_venv pipx_install pnpm_add pnpm_global pnpm_offline postgresql_data postgresql_service
    pre_commit python_processes sqlite_wal uv_add uv_script uv_sync_offline uv_tool yarn_offline
}
