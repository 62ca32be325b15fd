//! Tests of discovery, on made-up hosts in temporary folders.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use super::*;

/// A made-up host, whose home is `home/ada` and whose workspace is `home/ada/app`.
struct Fixture {
    root: PathBuf,
    _folder: tempfile::TempDir,
}

impl Fixture {
    /// Creates the files in `entries`. Each is the path of an executable file, or `link>target` for a symlink.
    fn new(entries: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let fixture = Self { root: folder.path().canonicalize().unwrap(), _folder: folder };
        for entry in entries.split_whitespace() {
            let (name, target) = entry.split_once('>').unwrap_or((entry, ""));
            let path = fixture.at(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            if target.is_empty() {
                fs::write(&path, "").unwrap();
                fs::set_permissions(&path, fs::Permissions::from_mode(0o700)).unwrap();
            } else {
                symlink(fixture.at(target), &path).unwrap();
            }
        }
        fixture
    }

    /// Returns the real path for `name`, in which `/` and `~` are those of the made-up host. A relative name is
    /// returned as it is.
    fn at(&self, name: &str) -> PathBuf {
        let name = name.replacen('~', "/home/ada", 1);
        name.strip_prefix('/').map_or_else(|| name.clone().into(), |rest| self.root.join(rest))
    }

    /// Parses `NAME=PATH[:PATH]` words into an environment with real paths.
    fn env(&self, variables: &str) -> BTreeMap<String, String> {
        let paths = |list: &str| std::env::join_paths(list.split(':').map(|name| self.at(name))).unwrap();
        let pairs = variables.split_whitespace().map(|variable| variable.split_once('=').unwrap());
        pairs.map(|(name, list)| (name.to_owned(), paths(list).into_string().unwrap())).collect()
    }

    /// Runs discovery, checks that each path is one that the file server can show, and leaves out the real system's
    /// paths.
    fn discover(&self, variables: &str, extra: &[&str]) -> HostTools {
        let extra: Vec<_> = extra.iter().map(|name| self.at(name)).collect();
        let mut tools = discover(&self.env(variables), &self.at("~"), &[self.at("~/app")], &extra);
        for path in tools.system.iter().chain(tools.toolchains.iter().flat_map(|toolchain| &toolchain.paths)) {
            assert!(path.symlink_metadata().is_ok(), "{path:?} is missing");
            assert!(!path.ancestors().skip(1).any(Path::is_symlink), "{path:?} is behind a link");
        }
        tools.system.retain(|path| path.starts_with(&self.root));
        tools
    }

    #[track_caller]
    fn assert_paths(&self, found: impl IntoIterator<Item = PathBuf>, expected: &str) {
        let expected: BTreeSet<_> = expected.split_whitespace().map(|name| self.at(name)).collect();
        assert_eq!(found.into_iter().collect::<BTreeSet<_>>(), expected);
    }

    #[track_caller]
    fn assert_shares(&self, variables: &str, toolchains: &str, system: &str) {
        let tools = self.discover(variables, &[]);
        self.assert_paths(tools.toolchains.into_iter().flat_map(|toolchain| toolchain.paths), toolchains);
        self.assert_paths(tools.system, system);
    }
}

fn host_with_rust() -> Fixture {
    Fixture::new(
        "~/.cargo/bin/rustup ~/.cargo/bin/cargo>rustup ~/.cargo/credentials.toml ~/.cargo/config.toml
         ~/.cargo/registry/index/main/config.json ~/.cargo/registry/cache/a
         ~/.rustup/toolchains/stable/bin/rustc ~/.rustup/settings.toml ~/.rustup/downloads/a ~/.pyenv/bin/pyenv",
    )
}

const RUST_TOOLS: &str = "~/.cargo/bin ~/.rustup/toolchains ~/.rustup/settings.toml";

#[test]
fn rust_is_shared_without_its_credentials() {
    host_with_rust().assert_shares("PATH=~/.cargo/bin", RUST_TOOLS, "");
}

/// Returns the folder of each cache for the project in `~/app`, and the default folder that is linked to it.
fn caches(host: &Fixture, variables: &str) -> Vec<(PathBuf, Option<PathBuf>)> {
    let (env, home, writable) = (host.env(variables), host.at("~"), [host.at("~/app")]);
    let tools = crate::project_tools::ProjectTools::detect(&writable[0], None);
    let caches = CacheFinder::new(&env, &home, &writable, &writable[0], &tools).caches();
    caches.into_iter().map(|cache| (cache.folder, cache.default_folder)).collect()
}

#[test]
fn only_the_caches_of_the_projects_tools_are_shared() {
    let host = Fixture::new("~/app/package.json ~/.npm/_cacache/a ~/.cache/pip/http/a ~/.m2/repository/a");
    assert_eq!(caches(&host, ""), [(host.at("~/.npm"), None)]);
}

#[test]
fn cargos_registry_is_shared_whenever_cargo_is() {
    let host = host_with_rust();
    assert_eq!(caches(&host, "PATH=~/.cargo/bin"), [(host.at("~/.cargo/registry"), None)]);
}

#[test]
fn a_cache_that_was_moved_is_linked_to_its_default_place() {
    let host = Fixture::new("~/app/pom.xml ~/app/uv.lock ~/.m2/settings.xml ~/jars/a /fast/uv/a ~/.cache/uv/a");
    let settings = "\u{feff}<settings>\r\n  <localRepository>${user.home}/jars</localRepository>\r\n</settings>";
    fs::write(host.at("~/.m2/settings.xml"), settings).unwrap();
    let expected = [("/fast/uv", "~/.cache/uv"), ("~/jars", "~/.m2/repository")];
    assert_eq!(
        caches(&host, "XDG_CACHE_HOME=/fast"),
        expected.map(|(real, link)| (host.at(real), Some(host.at(link))))
    );
}

#[test]
fn a_cache_is_never_a_broad_folder_or_one_that_the_guest_controls() {
    let host = Fixture::new("~/app/uv.lock ~/app/cache/a ~/.cache/pip>~/app/cache ~/.ssh/a");
    for variables in ["UV_CACHE_DIR=~", "UV_CACHE_DIR=~/.cache", "UV_CACHE_DIR=~/.ssh", "UV_CACHE_DIR=~/app/cache"] {
        assert_eq!(caches(&host, variables), [], "{variables}");
    }
}

#[test]
fn variables_move_a_toolchain() {
    let host = Fixture::new("/c/bin/rustup /r/toolchains/a ~/.rustup/toolchains/a /j/lib/jvm.cfg /j/conf/management/a");
    host.assert_shares("PATH=/c/bin:/c CARGO_HOME=/c RUSTUP_HOME=/r JAVA_HOME=/j", "/c/bin /r/toolchains /j/lib", "");
}

#[test]
fn every_symlink_on_the_way_to_a_toolchain_is_listed() {
    let host = Fixture::new("/home>var/home /var/home/ada/.cargo>/data/cargo /data/cargo/bin/cargo");
    host.assert_shares("PATH=~/.cargo/bin", "/home /var/home/ada/.cargo /data/cargo/bin", "");
}

#[test]
fn the_symlinks_of_a_version_manager_are_listed() {
    let node = "~/.fnm/node-versions/v22/installation";
    let host = Fixture::new(&format!(
        "{node}/bin/node {node}/include/node/a {node}/etc/npmrc ~/.fnm/aliases/default>{node}
         /run/shells/1>~/.fnm/aliases/default"
    ));
    host.assert_shares(
        "PATH=/run/shells/1/bin",
        &format!("/run/shells/1 ~/.fnm/aliases {node}/bin {node}/include"),
        "",
    );
}

#[test]
fn a_symlink_from_the_home_folder_to_a_system_path_is_listed_as_a_toolchain() {
    let host = Fixture::new("~/.nix-profile>/profiles/ada /profiles/ada>../store/env /store/env/bin/jq");
    host.assert_shares("PATH=~/.nix-profile/bin", "~/.nix-profile", "/profiles/ada /store/env/bin");
}

#[test]
fn prefixes_are_known_by_their_markers() {
    let host = Fixture::new(
        "/tmp/e/conda-meta/state /tmp/e/bin/a /tmp/e/lib/a /tmp/e/.condarc /tmp/e/etc/conda/activate.d/a
         ~/venv/pyvenv.cfg ~/venv/pip.conf ~/venv/bin/python>~/py/bin/python3 ~/py/bin/python3 ~/py/include/python3.13/a
         ~/bin/node>~/node/bin/node ~/bin/private ~/node/bin/node ~/node/include/node/a",
    );
    let expected = "/tmp/e/bin /tmp/e/lib ~/venv/bin ~/venv/pyvenv.cfg ~/py/bin ~/py/include
        ~/bin/node ~/node/bin ~/node/include";
    host.assert_shares("PATH=/tmp/e/bin:~/venv/bin:~/bin", expected, "");
}

#[test]
fn local_bin_on_path_shares_uv_and_nothing_private() {
    let uv = "~/.local/share/uv";
    let host = Fixture::new(&format!(
        "~/.local/bin/uv ~/.local/include/node/a ~/.local/share/keyrings/a {uv}/credentials/a
         {uv}/python/3/bin/python3 {uv}/tools/t/pyvenv.cfg {uv}/tools/t/uv-receipt.toml"
    ));
    host.assert_shares("PATH=~/.local/bin", &format!("~/.local/bin {uv}/python/3/bin {uv}/tools/t/pyvenv.cfg"), "");
}

#[test]
fn an_install_of_unknown_layout_is_shared_without_its_settings() {
    let jq = "~/.asdf/installs/jq/1";
    let host =
        Fixture::new(&format!("~/.asdf/shims/jq {jq}/jq {jq}/etc/a {jq}/.npmrc ~/.asdf/installs/jq/2>~/mail ~/mail/a"));
    host.assert_shares("PATH=~/.asdf/shims", &format!("~/.asdf/shims {jq}/jq"), "");
}

#[test]
fn unknown_folders_are_shared_only_outside_the_home_folder() {
    let host = Fixture::new("~/bin/a /data/bin/a /data/lib/a /loop>loop");
    host.assert_shares("PATH=~/bin:/data/bin:/missing:/loop:data/bin:", "", "/data/bin");
}

#[test]
fn a_configured_folder_is_shared_unless_it_is_missing_or_holds_the_home_folder() {
    let host = Fixture::new("~/bin/a");
    let tools = host.discover("PATH=~/bin", &["~/bin", "~", "/home", "~/bin/..", "/missing"]);
    assert_eq!(tools.toolchains, [Toolchain { name: "configured".into(), paths: vec![host.at("~/bin")] }]);
}

#[test]
fn the_home_folder_is_never_a_prefix_or_a_part() {
    let host = Fixture::new(
        "~/pyvenv.cfg ~/bin/a ~/lib/a /home/conda-meta/a ~/.ssh/id ~/mail/a ~/.cargo/bin>~ ~/.deno/bin>~/.ssh
         ~/.bun/bin>. ~/old/pyvenv.cfg ~/old/bin/a ~/old/lib>~/mail ~/old/share>.",
    );
    let variables = "PATH=~:/home:~/bin:~/.cargo/bin:~/.deno/bin:~/.bun/bin:~/old/bin VIRTUAL_ENV=~ GOPATH=~";
    host.assert_shares(variables, "~/old/bin ~/old/pyvenv.cfg", "");
}

#[test]
fn nothing_is_reached_through_the_workspace() {
    let host = Fixture::new(
        "~/app/.venv/pyvenv.cfg ~/app/.venv/bin/a ~/app/swapped>/data /data/bin/a
         /data/pyvenv.cfg /outside>~/app/swapped",
    );
    let variables = "PATH=~/app/.venv/bin:~/app/swapped/bin:/outside/bin:~/app/../../../data/bin VIRTUAL_ENV=/outside";
    assert_eq!(host.discover(variables, &["~/app/.venv", "/outside"]), HostTools::default());
}

#[test]
fn only_the_listed_parts_of_etc_are_shared() {
    let host = Fixture::new(
        "/usr/bin/a /bin>usr/bin /usr/lib/os-release /var/log/a /etc/os-release>../usr/lib/os-release /etc/passwd
         /etc/gitconfig /etc/ssh/a /etc/ssl/private/a /etc/ssl/certs/a /etc/java-17/a /etc/maven/settings.xml",
    );
    let paths = system_paths(&HostFacts::new(&BTreeMap::new(), &host.at("~"), &[]), &host.root);
    host.assert_paths(outermost(paths), "/usr /bin /etc/os-release /etc/ssl/certs /etc/java-17");
}

#[test]
fn a_home_folder_in_a_system_tree_is_cut_out() {
    let host = Fixture::new("/opt/sdk/a /opt/users/ada/notes /opt/logs>/var/log /var/log/a /opt/self>.");
    let paths = system_paths(&HostFacts::new(&BTreeMap::new(), &host.at("/opt/users/ada"), &[]), &host.root);
    host.assert_paths(paths, "/opt/sdk /opt/logs /opt/self");
}

#[test]
fn programs_are_never_taken_from_the_workspace() {
    let host = Fixture::new(
        "~/app/bin/prog /linked/prog>~/app/bin/prog /folder/prog/a /plain/prog
         /good/prog>multi /good/multi /later/prog",
    );
    fs::set_permissions(host.at("/plain/prog"), fs::Permissions::from_mode(0o600)).unwrap();
    let env = host.env("PATH=:.:~/app/bin:/linked:/folder:/plain:/good:/later");
    let find = |name| find_program(name, &env, &[host.at("~/app")]);
    assert_eq!(find("prog"), Some(host.at("/good/prog")));
    assert_eq!(find("../good/prog"), None);
    assert_eq!(find("no-such-program"), None);
}

#[test]
fn the_windows_folders_that_wsl_puts_on_path_are_not_shared() {
    let fixture = Fixture::new("/mnt/c/Windows/cmd.exe /mnt/c/Users/ada/bin/tool /mnt/d/linux/bin/tool");
    for folder in ["/mnt/c/Windows", "/mnt/c/Users/ada/bin"] {
        fs::set_permissions(fixture.at(folder), fs::Permissions::from_mode(0o777)).unwrap();
    }
    fixture.assert_shares("PATH=/mnt/c/Windows:/mnt/c/Users/ada/bin:/mnt/d/linux/bin", "", "/mnt/d/linux/bin");
}
