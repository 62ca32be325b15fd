//! The guest is a whole system, in which the user can become root and install things, and none of that reaches the host.

use serde_json::json;
use vmtool_tests::{Project, Session, run};

#[test]
fn the_user_can_administer_the_guest() {
    let project = Project::default();
    let mut session = project.serve(&[]);
    sudo_and_su_need_no_password(&mut session);
    accounts_can_be_added_and_used(&project, &mut session);
    a_package_is_installed_in_the_guest_alone(&project, &mut session);
    packages_have_their_settings_and_folders(&project, &mut session);
}

fn sudo_and_su_need_no_password(session: &mut Session) {
    assert_eq!(session.sh("sudo -n id -u; su -c 'id -u'; su - -c 'echo $HOME'"), "0\n0\n/root\n");
    assert_eq!(session.sh("A=1 sudo B=2 sh -c 'echo $A,$B,$HOME'; A=1 sudo -E sh -c 'echo $A'"), ",2,/root\n1\n");
}

fn accounts_can_be_added_and_used(project: &Project, session: &mut Session) {
    let script = "sudo useradd -m tester; sudo -u tester id -un; sudo runuser -l tester -c pwd; sudo -iu tester pwd";
    assert_eq!(session.sh(script), "tester\n/home/tester\n/home/tester\n");
    project.host("! id tester");
}

fn a_package_is_installed_in_the_guest_alone(project: &Project, session: &mut Session) {
    project.write(
        "made/DEBIAN/control",
        "Package: made-up\nVersion: 1\nArchitecture: all\nMaintainer: -\nDepends: libc6\nDescription: -\n",
    );
    project.host(
        "install -D /bin/echo made/usr/bin/made-up; chmod -R u=rwX,go=rX made; dpkg-deb --root-owner-group -b made",
    );
    assert_eq!(session.sh("sudo dpkg -i made.deb >/dev/null; made-up installed"), "installed\n");
    project.host("! test -e /usr/bin/made-up && ! dpkg -s made-up");
}

fn packages_have_their_settings_and_folders(project: &Project, session: &mut Session) {
    let script =
        "cat /etc/host.conf; stat -c '%n %a %U' /var/log /var/cache/apt/archives/partial /run/lock; readlink /var/run";
    assert_eq!(session.sh(script), project.host(script));
    // This folder is closed to the user on the host.
    session.sh("sudo touch /var/cache/apt/archives/partial/a; touch /run/lock/a");
    assert_eq!(
        session.sh("find /var/log /etc/ssl/private /var/backups -type f ! -newer /etc/passwd 2>/dev/null || true"),
        ""
    );
    session.sh("not test -e /etc/machine-id; not test -e /etc/fstab; not sudo grep -F '$' /etc/shadow");
}

#[test]
fn the_config_can_turn_sudo_off() {
    let project = Project::default();
    project.write(".vmtool.toml", "sudo = false");
    let mut session = project.serve(&[]);
    session.sh("not sudo -n true 2>/dev/null; not su -c true </dev/null 2>/dev/null");
    assert_eq!(session.call("unstable/describeGuest", json!({}))["canBeRoot"], false);
}

/// The host is made up in a namespace, in which `/etc` and APT's lists are copies that the test can change.
#[test]
fn credentials_beside_the_systems_public_files_stay_out() {
    let mut project = Project::default();
    // The list of public files is cached, and this host's must not serve another test.
    project.use_own_cache_folder();
    let script = r#"
        cp -a /etc ../etc 2>/dev/null || true; mkdir ../lists
        mount --bind ../etc /etc; mount --bind ../lists /var/lib/apt/lists
        cd /etc; rm -rf apt/sources.list*; mkdir -p apt/auth.conf.d
        echo MADE-UP | tee -a host.conf local.conf apt/auth.conf apt/auth.conf.d/a.conf apt/apt.conf.d/99proxy apt/keyrings/a.key >/dev/null
        echo 'deb https://ada:MADE-UP@apt.test/a stable main' > apt/sources.list
        echo 'deb https://apt.test/mAdE0uPt0kEn1234/b stable main' >> apt/sources.list
        touch /var/lib/apt/lists/apt.test_a_dists_stable_Release /var/lib/apt/lists/apt.test_mAdE0uPt0kEn1234_b_dists_stable_Release
        cd - >/dev/null
        exec "$0" exec --root -- sh -c 'grep -rlis "made.up" /etc; cat /etc/apt/sources.list; ls /var/lib/apt/lists /etc/host.conf /etc/issue 2>/dev/null; true'"#;
    assert_eq!(
        run(&mut project.in_namespace(script)).ok(),
        "deb https://apt.test/a stable main\n/etc/issue\n\n/var/lib/apt/lists:\napt.test_a_dists_stable_Release\n"
    );
}
