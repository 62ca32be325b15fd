//! Carries out the bridge's commands on the file servers.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::sync::MutexGuard;

use vmtool_share_fs::{HostChange, HostChangeKind, Server};

use super::file_servers::FileServers;
use crate::control::{
    Approve, CountRequests, EndCall, ExpectChanges, HostChanges, OutdatedRoot, SetJournalOwner, VmmCommand, VmmRequest,
};

/// Carries out the command on each of `lines` and writes its reply to `socket`, until the bridge closes the socket.
pub fn serve(
    servers: &FileServers,
    lines: impl Iterator<Item = io::Result<String>>,
    mut socket: &UnixStream,
) -> io::Result<()> {
    for line in lines {
        let command = serde_json::from_str(&line?)?;
        for reply in execute(servers, command)? {
            socket.write_all((reply + "\n").as_bytes())?;
        }
    }
    Ok(())
}

/// Carries out a command, and returns the lines of its reply.
fn execute(servers: &FileServers, command: VmmCommand) -> serde_json::Result<Vec<String>> {
    match command {
        VmmCommand::TakeChanges { poll } => {
            take_changes(servers, poll).into_parts().iter().map(serde_json::to_string).collect()
        }
        VmmCommand::EndCall(EndCall) => encode_reply::<EndCall>(lock_mounts(servers).end_call()),
        VmmCommand::SetJournalOwner(SetJournalOwner { owner, running }) => {
            encode_reply::<SetJournalOwner>(lock_mounts(servers).switch_owner(owner, &running))
        }
        VmmCommand::ExpectChanges(ExpectChanges(owner)) => {
            lock_mounts(servers).expect_changes(&owner);
            encode_reply::<ExpectChanges>(())
        }
        VmmCommand::Approve(Approve(path)) => {
            lock_mounts(servers).approve(&path);
            encode_reply::<Approve>(())
        }
        VmmCommand::CountRequests(CountRequests) => {
            let mounts = lock_mounts(servers);
            let counts = mounts.request_counts().iter().map(|(kind, count)| ((*kind).to_owned(), *count)).collect();
            encode_reply::<CountRequests>(counts)
        }
    }
}

/// Encodes a one-line reply. Naming `R` makes the compiler check that the reply has the type that the bridge expects.
fn encode_reply<R: VmmRequest>(reply: R::Reply) -> serde_json::Result<Vec<String>> {
    Ok(vec![serde_json::to_string(&reply)?])
}

/// Locks the server of `mounts`, and has it close the files that the guest has written and bring its journal
/// up to date.
fn lock_mounts(servers: &FileServers) -> MutexGuard<'_, Server> {
    let mut server = servers.mounts.server();
    server.tick();
    server
}

fn take_changes(servers: &FileServers, poll: bool) -> HostChanges {
    let mut root = servers.root.server();
    let outdated_root = summarise_root_changes(root.take_changes(poll));
    let mut degraded: BTreeSet<_> = root.degraded().collect();
    drop(root);

    let replaced_share = servers.mounts.replaced_folder().map(|path| path.to_string_lossy().into_owned());
    let mut mounts = lock_mounts(servers);
    degraded.extend(mounts.degraded());
    let changes = mounts.take_changes(poll);
    let list_ahead = mounts.suggest_listing();
    HostChanges { changes, is_partial: false, list_ahead, outdated_root, replaced_share, degraded }
}

/// Picks one change that makes the guest's root outdated, preferring one that is not just an addition.
fn summarise_root_changes(changes: Vec<HostChange>) -> Option<OutdatedRoot> {
    let relevant = changes.into_iter().filter(|change| change.contradicts && !is_in_python_cache(change));
    let outdated = relevant.map(|change| OutdatedRoot {
        is_addition: matches!(change.kind, HostChangeKind::Created(_)),
        path: format!("/{}", String::from_utf8_lossy(&change.path)),
    });
    outdated.min_by_key(|outdated| outdated.is_addition)
}

/// Whether the change is in a `__pycache__` folder. Python writes those whenever it runs on the host, and a stale one
/// is harmless because Python checks it against the sources.
fn is_in_python_cache(change: &HostChange) -> bool {
    change.path.split(|byte| *byte == b'/').any(|name| name == b"__pycache__")
}
