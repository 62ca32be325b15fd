//! An image of a real distribution, Debian.

use vmtool_tests::{Terminal, setting};

use super::guest::assert_tools_work;
use super::registry::Server;
use super::{in_home, project};

#[test]
fn debian_comes_whole_from_a_registry_and_keeps_what_is_installed() {
    let project = project();
    let archive = setting("VMTOOL_TEST_IMAGES") + "/debian.tar";
    project.host(&format!(
        "umoci new --image ~/layout:debian; umoci raw add-layer --image ~/layout:debian {archive}
         mkdir -p package/DEBIAN package/usr/bin; printf '#!/bin/sh\\necho is-installed' > package/usr/bin/made; chmod -R 755 package
         printf 'Package: made\\nVersion: 1\\nArchitecture: all\\nMaintainer: none\\nDescription: made up\\n' > package/DEBIAN/control
         printf '#!/bin/sh\\nuseradd --system made' > package/DEBIAN/postinst
         chmod 755 package/DEBIAN/postinst; dpkg-deb --root-owner-group -b package made.deb; rm -r package"
    ));
    let registry = Server::registry(&project, "");
    let name = registry.push(&project, "debian", "debian", "--dest-compress-format zstd");
    let mut session =
        project.serve(&["--image", &name, "--keep", "debian", "--root", "--mount", &format!("{archive}:/debian.tar")]);
    assert_tools_work(&mut session);
    session.sh("tar --compare --numeric-owner -f /debian.tar -C / ./usr; dpkg -i made.deb; dpkg --audit");
    drop(session);

    let terminal = Terminal::open(&project);
    terminal.enter(&format!("vmtool shell --image {name} --keep debian"));
    terminal.wait_for_prompt("/workspace$");
    terminal.enter("made && id made && test $(id -u) != 0 && touch ~/mine && su -c true && sudo dpkg -r made; exit");
    terminal.assert_exit_code(0);
    terminal.wait_for("is-installed");
}

#[test]
fn extended_attributes_reach_the_guest_and_survive_a_change() {
    let project = project();
    let archive = setting("VMTOOL_TEST_IMAGES") + "/debian.tar";
    project.host(&format!(
        "cd; python3 -IS {}/tests/images/layers.py; umoci new --image layout:debian
         for layer in {archive} lower.tar; do umoci raw add-layer --image layout:debian $layer; done",
        setting("VMTOOL_TEST_SOURCE")
    ));
    let show = "cd /data; getfattr --only-values -n user.note owned; echo; getcap owned";
    let outcome = project
        .exec(&["--image", &in_home(&project, "layout:debian"), "--root"], &format!("{show}; touch owned; {show}"));
    assert_eq!(outcome.ok(), "two\nlines\nowned cap_net_raw=ep\n".repeat(2));
}
