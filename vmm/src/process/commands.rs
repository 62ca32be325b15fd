//! Carries out the bridge's commands on the file servers.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::Metadata;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::MutexGuard;

use vmtool_share_fs::{FileKind, HostChange, HostChangeKind, Server};

use super::file_servers::FileServers;
use crate::control::{
    Approve, CountExits, CountRequests, EndCall, ExpectChanges, HostChanges, InspectSecret, OpenSecret, RefuseHolding,
    SetJournalOwner, TakeWrittenFiles, VmmCommand, VmmRequest,
};
use crate::machine::ExitCounts;

/// Carries out the command on each of `lines` and writes its reply to `socket`, until the bridge closes the socket.
pub fn serve(
    servers: &FileServers,
    exits: Option<&ExitCounts>,
    lines: impl Iterator<Item = io::Result<String>>,
    mut socket: &UnixStream,
) -> io::Result<()> {
    for line in lines {
        let command = serde_json::from_str(&line?)?;
        for reply in execute(servers, exits, command)? {
            socket.write_all((reply + "\n").as_bytes())?;
        }
    }
    Ok(())
}

/// Carries out a command, and returns the lines of its reply.
fn execute(servers: &FileServers, exits: Option<&ExitCounts>, command: VmmCommand) -> serde_json::Result<Vec<String>> {
    match command {
        VmmCommand::TakeChanges { poll } => {
            take_changes(servers, poll).into_parts().iter().map(serde_json::to_string).collect()
        }
        VmmCommand::EndCall(EndCall) => encode_reply::<EndCall>(lock_mounts(servers).end_call()),
        VmmCommand::SetJournalOwner(SetJournalOwner { owner, running }) => {
            servers.mounts.server.run_unlocked(|server| server.journal_sync(true));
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
        VmmCommand::RefuseHolding(RefuseHolding(path)) => {
            lock_mounts(servers).refuse_holding(path.as_deref());
            encode_reply::<RefuseHolding>(())
        }
        VmmCommand::TakeWrittenFiles(TakeWrittenFiles) => {
            encode_reply::<TakeWrittenFiles>(servers.written_files.take())
        }
        VmmCommand::InspectSecret(InspectSecret(path)) => {
            servers.mounts.server.run_unlocked(Server::guard_scan);
            encode_reply::<InspectSecret>(lock_mounts(servers).inspect_secret(&path))
        }
        VmmCommand::OpenSecret(OpenSecret(path, access)) => {
            lock_mounts(servers).open_secret(&path, access);
            encode_reply::<OpenSecret>(())
        }
        VmmCommand::CountExits(CountExits) => {
            encode_reply::<CountExits>(exits.map(ExitCounts::by_reason).unwrap_or_default())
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
    servers.mounts.server.run_unlocked(|server| server.journal_sync(false));
    let mut server = servers.mounts.server.lock();
    server.tick();
    server
}

fn take_changes(servers: &FileServers, poll: bool) -> HostChanges {
    let mut root = servers.root.server.lock();
    let mut root_changes = root.take_changes(poll);
    let mut degraded: BTreeSet<_> = root.degraded().collect();
    drop(root);
    let replaced_parts = servers.root_parts.replaced(poll);
    // The guest is better off with what it has cached of a replaced part than with nothing.
    root_changes.retain(|change| !replaced_parts.iter().any(|part| root_path(change).starts_with(part)));
    if !root_changes.iter().any(|change| change.contradicts) {
        root_changes.clear();
    }
    let text = |path: &Path| path.to_string_lossy().into_owned();
    let private_folder = find_private_folder(&root_changes).as_deref().map(text);
    let replaced_root_part = replaced_parts.first().map(|part| text(part));

    let replaced_share = servers.mounts.server.replaced_folder().map(text);
    let mut mounts = lock_mounts(servers);
    degraded.extend(mounts.degraded());
    HostChanges {
        changes: mounts.take_changes(poll),
        root_changes,
        is_partial: false,
        list_ahead: mounts.suggest_listing(),
        replaced_root_part,
        private_folder,
        replaced_share,
        degraded,
    }
}

/// Returns the host path that a change of the root share is about.
fn root_path(change: &HostChange) -> PathBuf {
    Path::new("/").join(OsStr::from_bytes(&change.path))
}

/// Finds a folder that is no longer shown because others may no longer read it. The guest could still reach its
/// subfolders through the nodes that it holds.
fn find_private_folder(changes: &[HostChange]) -> Option<PathBuf> {
    let is_private = |stat: Metadata| stat.is_dir() && stat.mode() & 0o005 != 0o005;
    let is_gone = |same_path: &&[HostChange]| {
        same_path[0].kind == HostChangeKind::Removed(FileKind::Folder)
            && !same_path.iter().any(|change| matches!(change.kind, HostChangeKind::Created(_)))
    };
    let gone = changes.chunk_by(|a, b| a.path == b.path).filter(is_gone);
    gone.map(|same_path| root_path(&same_path[0])).find(|path| path.symlink_metadata().is_ok_and(is_private))
}
