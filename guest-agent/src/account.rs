//! The user account that tools and commands run under.

use std::io;

use rustix::process::{Gid, Uid};
use rustix::thread;
use vmtool_protocol::setup::Setup;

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
