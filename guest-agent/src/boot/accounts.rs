//! Writes the guest's accounts: root, the user, and the system's own, which come from the host or from the image.

use std::fs;

use vmtool_protocol::setup::{Setup, User};

use super::error::BootError;
use super::user_files::replace_file_with_mode;

/// Writes the account databases. It must run inside the new root.
pub fn create(setup: &Setup) -> Result<(), BootError> {
    let in_image = |path| if setup.has_image { fs::read_to_string(path).unwrap_or_default() } else { String::new() };
    let system = &setup.system_accounts;
    let passwd = merge(&[&passwd_entries(&setup.user), &system.passwd, &in_image("/etc/passwd")]);
    let [own_groups, supplementary_groups] = group_entries(&setup.user);
    let group = merge(&[&own_groups, &system.group, &supplementary_groups, &in_image("/etc/group")]);
    // No account has a password that could be entered.
    let shadow: String = passwd.lines().map(|line| format!("{}:*:::::::\n", name_in(line))).collect();
    replace_file_with_mode("/etc/passwd", &passwd, 0o644)?;
    replace_file_with_mode("/etc/group", &group, 0o644)?;
    replace_file_with_mode("/etc/shadow", &merge(&[&in_image("/etc/shadow"), &shadow]), 0o600)
}

/// Returns the lines of `/etc/passwd` for root, the user and nobody.
fn passwd_entries(User { name, uid, gid, home, .. }: &User) -> String {
    let shell = crate::process::find_shell();
    let root_home = if *uid == 0 { home } else { "/root" };
    let mut entries = format!("root:x:0:0:root:{root_home}:{shell}\n");
    if *uid != 0 {
        entries += &format!("{name}:x:{uid}:{gid}::{home}:{shell}\n");
    }
    entries + "nobody:x:65534:65534::/nonexistent:/bin/false\n"
}

/// Returns the lines of `/etc/group` for root, the user's own group and nogroup, and then those for the user's other
/// groups.
fn group_entries(User { name, gid, groups, .. }: &User) -> [String; 2] {
    let own = if *gid == 0 { String::new() } else { format!("{name}:x:{gid}:\n") };
    let others = groups.iter().filter(|other| **other != 0 && *other != gid);
    [format!("root:x:0:\n{own}nogroup:x:65534:\n"), others.map(|id| format!("group{id}:x:{id}:{name}\n")).collect()]
}

/// Joins the lines of several databases, and keeps only the first line for each name.
///
/// An id that appears under several names resolves to the first.
fn merge(databases: &[&str]) -> String {
    let mut names = std::collections::HashSet::new();
    let lines = databases.iter().flat_map(|database| database.lines());
    lines.filter(|line| names.insert(name_in(line))).flat_map(|line| [line, "\n"]).collect()
}

fn name_in(line: &str) -> &str {
    line.split(':').next().unwrap_or_default()
}
