//! Each way to install, as a user with an empty home. `scripts/test packages` makes what they install.

use vmtool_tests::{Project, binary_folder, run, setting};

use crate::driver::{Pi, project, source};

/// Returns a project with no config and no cache, and with the result of `folder` first on its `PATH`.
fn fresh_user(folder: impl Fn(&Project) -> String) -> Project {
    let mut project = project();
    project.host("rm -r ~/.config");
    project.env.retain(|name, _| !["VMTOOL_BIN", "XDG_CACHE_HOME", "XDG_CONFIG_HOME"].contains(&&**name));
    project.env.insert("PATH".into(), format!("{}:{}", folder(&project), setting("PATH")));
    project
}

fn assert_exec_undo_and_pi_work(project: &Project) {
    assert_eq!(project.host("vmtool exec -- sh -c 'hostname > made'; cat made; vmtool undo --yes >&2; ls"), "vmtool\n");
    let mut pi = Pi::start(project, "vmtool", &["pi"]);
    pi.guest_boot_id();
    pi.quit();
}

#[test]
fn cargo_install_gives_one_binary_from_a_path_and_from_git() {
    for way in ["path", "git"] {
        let project = fresh_user(|_| source(&format!("packages/{way}/bin")));
        assert_eq!(project.host(&format!("ls {}", source(&format!("packages/{way}/bin")))), "vmtool\n");
        assert_exec_undo_and_pi_work(&project);
    }
}

/// Returns a fresh user who has unpacked the release tarball into `~/.local`.
fn user_of_the_tarball() -> Project {
    let project = fresh_user(|project| project.outside("home/.local/bin").display().to_string());
    project.host(&format!(
        "mkdir ~/.local; tar -xf {}/vmtool-*-linux.tar.gz -C ~/.local --strip-components=1",
        source("packages")
    ));
    project
}

#[test]
fn the_tarball_has_the_binary_its_manual_completions_and_notices() {
    let project = user_of_the_tarball();
    assert_exec_undo_and_pi_work(&project);
    assert!(project.host("MANWIDTH=200 man vmtool-exec").contains("--allow-host"));
    let complete = "COMP_WORDS=(vmtool exec --allow-h); COMP_CWORD=2; _vmtool vmtool --allow-h exec; echo $COMPREPLY";
    assert_eq!(
        project.host(&format!(". ~/.local/share/bash-completion/completions/vmtool; {complete}")),
        "--allow-host\n"
    );
    project.host("grep -q '^tokio .*: MIT' ~/.local/share/doc/vmtool/THIRD-PARTY");
}

#[test]
fn the_tarball_boots_its_own_kernel_on_a_host_without_apt() {
    let project = user_of_the_tarball();
    // The link shows that the kernel is found beside the binary itself.
    project.host("mkdir ../bin; ln -s ~/.local/bin/vmtool $(command -v qemu-system-x86_64 sh uname) ../bin");
    let without_apt =
        |arguments: &[&str]| run(project.command("vmtool").env("PATH", project.outside("bin")).args(arguments)).ok();
    let release = without_apt(&["exec", "--", "uname", "-r"]);
    assert!(without_apt(&["setup"]).starts_with("kernel: tuned "));
    let config = project.read("../home/.local/share/doc/vmtool/kernel/config");
    assert!(config.contains(&format!(" {} Kernel Configuration", release.trim())), "{release}");
}

#[test]
fn the_tarball_offers_the_source_of_its_kernel() {
    let project = user_of_the_tarball();
    let listing = project.host(&format!(
        "cd ~/.local/share/doc/vmtool/kernel; source=$(ls {}/*-kernel-source.tar)
         grep -q 'GNU GENERAL PUBLIC LICENSE' GPL-2.0; grep -qF $(basename $source) SOURCE-OFFER
         grep -q $(sha256sum < $source | cut -d' ' -f1) SOURCE-OFFER
         tar -xOf $source --wildcards '*/config' | cmp - config; tar -tf $source",
        source("packages")
    ));
    assert!(["/linux.tar.", "/build", "/vmtool.fragment"].iter().all(|name| listing.contains(name)), "{listing}");
}

#[test]
fn the_tarball_needs_no_newer_glibc_than_its_readme_says() {
    let project = user_of_the_tarball();
    // A weak symbol may be missing, but the loader insists on each version that is not marked as weak.
    let needed = project.host(
        "readelf --version-info ~/.local/bin/vmtool | sed -n 's/.*Name: GLIBC_\\([0-9.]*\\) *Flags: none.*/\\1/p' | sort -V | tail -n 1",
    );
    let readme = project.read("../home/.local/share/doc/vmtool/README.md");
    assert!(readme.contains(&format!("glibc {} or later", needed.trim())), "it needs glibc {needed}");
}

#[test]
fn installing_the_wheel_is_the_whole_set_up() {
    let project = fresh_user(|_| "/usr/bin".to_owned());
    let wheel = format!("{}/vmtool-*-manylinux_*.whl", source("packages"));
    project.host(&format!("/usr/bin/python3 -m venv ../venv; ../venv/bin/pip install --quiet --no-index {wheel}"));
    // Neither vmtool nor apt is on this PATH.
    project.host("mkdir ../bin; ln -s $(command -v qemu-system-x86_64 sh uname) ../bin");
    let program = "import vmtool; print(vmtool.Sandbox().commands.run(['uname', '-r']).stdout)";
    let mut python = project.command(project.outside("venv/bin/python").to_str().unwrap());
    let release = run(python.env("PATH", project.outside("bin")).args(["-c", program])).ok();
    let config = project.read("../venv/share/doc/vmtool/kernel/config");
    assert!(config.contains(&format!(" {} Kernel Configuration", release.trim())), "{release}");
}

#[test]
fn the_packed_extension_works_through_pi_install() {
    let project = fresh_user(|_| binary_folder().display().to_string());
    let tarball = project.host(&format!("ls {}/vmtool-pi-*.tgz", source("packages")));
    run(project.command(&setting("PI_BIN")).args(["install", &format!("npm:vmtool-pi@file:{}", tarball.trim())])).ok();
    let mut pi = Pi::plain(&project, &[]);
    pi.guest_boot_id();
    pi.quit();
}
