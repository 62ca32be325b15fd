//! The user as whom tools and commands run.

use std::io;

use rustix::process::{Gid, Uid};
use rustix::thread;
use vmtool_protocol::setup::Setup;

#[derive(Clone)]
pub struct Account {
    pub uid: Uid,
    pub gid: Gid,
    groups: Vec<Gid>,
}

impl Account {
    pub fn of(setup: &Setup) -> Self {
        let (uid, gid) = if setup.as_root { (0, 0) } else { (setup.user.uid, setup.user.gid) };
        let groups = setup.user.groups.iter().copied().map(Gid::from_raw).collect();
        Self { uid: Uid::from_raw(uid), gid: Gid::from_raw(gid), groups }
    }

    /// Changes the calling thread alone, for good. It allocates nothing, so a forked child may call it.
    pub fn assume(&self) -> io::Result<()> {
        thread::set_thread_groups(&self.groups)?;
        thread::set_thread_res_gid(self.gid, self.gid, self.gid)?;
        Ok(thread::set_thread_res_uid(self.uid, self.uid, self.uid)?)
    }
}
