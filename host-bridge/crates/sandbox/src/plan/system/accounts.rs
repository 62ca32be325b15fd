//! The accounts of the host's services, and the rules by which the guest's user becomes another one.

use std::fs;

use vmtool_protocol::setup::{SUDO_KEPT_VARIABLES, SystemAccounts, SystemFile};
use vmtool_settings::BaseSettings;

/// The lowest id that distributions give to a person.
const FIRST_PERSONAL_ID: u32 = 1000;
const PAM_PERMIT: &str =
    "auth required pam_permit.so\naccount required pam_permit.so\nsession required pam_permit.so\n";
/// The rules for every service that has no file of its own. Root needs no password, and other users need a real one.
const PAM_OTHER: &str = "auth sufficient pam_rootok.so\nauth required pam_unix.so\naccount required pam_permit.so\n\
    password required pam_unix.so\nsession required pam_permit.so\n";
/// The files that Debian's packages include in their own rules.
const PAM_COMMON: [(&str, &str); 5] = [
    ("common-auth", "auth required pam_unix.so\n"),
    ("common-account", "account required pam_permit.so\n"),
    ("common-password", "password required pam_unix.so\n"),
    ("common-session", "session required pam_permit.so\n"),
    ("common-session-noninteractive", "session required pam_permit.so\n"),
];

/// Returns the guest's sudoers file and PAM rules. The host's are not shared, since they may name a directory server.
pub fn rules(settings: &BaseSettings) -> Vec<SystemFile> {
    let mut pam = Vec::new();
    if settings.image().is_none() {
        pam.extend([("other", PAM_OTHER)].into_iter().chain(PAM_COMMON));
    }
    let mut sudoers = format!("Defaults env_keep += \"{SUDO_KEPT_VARIABLES}\"\nroot ALL=(ALL:ALL) ALL\n");
    if settings.allows_sudo() {
        pam.extend([("su", PAM_PERMIT), ("su-l", PAM_PERMIT)]);
        sudoers += "ALL ALL=(ALL:ALL) NOPASSWD: ALL\n";
    }
    let pam_file = |(name, rules): (&str, &str)| SystemFile {
        path: format!("/etc/pam.d/{name}"),
        content: rules.to_owned(),
        mode: 0o644,
    };
    let sudoers = SystemFile { path: "/etc/sudoers".to_owned(), content: sudoers, mode: 0o440 };
    pam.into_iter().map(pam_file).chain([sudoers]).collect()
}

/// Returns the host's system accounts. Packages own files by them, and dpkg refuses to run if one is missing.
pub fn of_host() -> SystemAccounts {
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    system_accounts(&read("/etc/passwd"), &read("/etc/group"))
}

fn system_accounts(passwd: &str, group: &str) -> SystemAccounts {
    let is_system_id = |id: &str| id.parse().is_ok_and(|id: u32| (1..FIRST_PERSONAL_ID).contains(&id));
    let mut accounts = SystemAccounts::default();
    let mut names = Vec::new();
    for line in passwd.lines() {
        if let [name, _password, uid, gid, _comment, home, shell] = line.split(':').collect::<Vec<_>>()[..]
            && is_system_id(uid)
        {
            accounts.passwd += &format!("{name}:x:{uid}:{gid}::{home}:{shell}\n");
            names.push(name);
        }
    }
    for line in group.lines() {
        if let [name, _password, gid, members] = line.split(':').collect::<Vec<_>>()[..]
            && is_system_id(gid)
        {
            let members: Vec<_> = members.split(',').filter(|member| names.contains(member)).collect();
            accounts.group += &format!("{name}:x:{gid}:{}\n", members.join(","));
        }
    }
    accounts
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn people_passwords_and_comments_are_left_out() {
        let passwd = "root:x:0:0::/root:/bin/sh\ndb:made-up:101:104:note:/var/db:/bin/sh\nada:x:1000:1000:Ada:/home/ada:/bin/sh\n+::::::";
        let accounts = system_accounts(passwd, "certs:made-up:103:ada,db\nada:x:1000:\n");
        assert_eq!(accounts.passwd, "db:x:101:104::/var/db:/bin/sh\n");
        assert_eq!(accounts.group, "certs:x:103:db\n");
    }
}
