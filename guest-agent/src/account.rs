//! The user account that tools and commands run under.

use std::io;

use rustix::process::{Gid, Uid};
use rustix::thread;
use vmtool_protocol::error::ErrorKind;
use vmtool_protocol::files::FileFailure;
use vmtool_protocol::guest::Environment;
use vmtool_protocol::setup::Setup;

use crate::account_files::{Entry, groups_of};

/// The user and group ids of tools and commands.
#[derive(Clone)]
pub struct Account {
    pub uid: Uid,
    pub gid: Gid,
    supplementary_groups: Vec<Gid>,
    /// Whether setuid programs, such as `sudo` and `su`, work.
    may_gain_privileges: bool,
}

impl Account {
    /// Takes the ids of the host's user, or root's uid and gid if commands are to run as root.
    pub fn from_setup(setup: &Setup) -> Self {
        let (uid, gid) = if setup.as_root { (0, 0) } else { (setup.user.uid, setup.user.gid) };
        let supplementary_groups = setup.user.groups.iter().copied().map(Gid::from_raw).collect();
        Self {
            uid: Uid::from_raw(uid),
            gid: Gid::from_raw(gid),
            supplementary_groups,
            may_gain_privileges: setup.allows_sudo,
        }
    }

    /// Returns the account with the name or the id `user`, and the variables that describe it. Without one, it returns
    /// this account and no variable.
    pub fn or_other(&self, user: Option<&str>) -> Result<(Self, Environment), FileFailure> {
        let Some(user) = user else { return Ok((self.clone(), Environment::new())) };
        let id = user.parse::<u32>().ok().filter(|id| *id != u32::MAX);
        let entry = Entry::find("/etc/passwd", &id.map_or(user.to_owned(), |id| format!("#{id}")));
        let known =
            entry.as_ref().and_then(|one| Some((one.text(0), one.number(2).ok()?, one.number(3).ok()?, one.text(5))));
        // As in a container, an id needs no account.
        let (name, uid, gid, home) = known.or(id.map(|id| (user, id, id, "/"))).ok_or_else(|| FileFailure {
            kind: ErrorKind::UnknownUser,
            message: format!("the VM has no user {user:.100}; create the account first, as root"),
        })?;
        let account = Self {
            uid: Uid::from_raw(uid),
            gid: Gid::from_raw(gid),
            supplementary_groups: groups_of(name, gid),
            ..*self
        };
        let variables = [("HOME", home), ("USER", name), ("LOGNAME", name)];
        Ok((account, variables.map(|(name, value)| (name.to_owned(), value.to_owned())).into()))
    }

    /// Permanently switches the calling thread, and no other, to this account.
    ///
    /// This does not allocate, so it may be called between fork and exec.
    pub fn switch_current_thread(&self) -> io::Result<()> {
        if !self.may_gain_privileges {
            thread::set_no_new_privs(true)?;
        }
        thread::set_thread_groups(&self.supplementary_groups)?;
        thread::set_thread_res_gid(self.gid, self.gid, self.gid)?;
        Ok(thread::set_thread_res_uid(self.uid, self.uid, self.uid)?)
    }
}
