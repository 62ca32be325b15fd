//! The `[vmtool: ...]` lines that tell the model what happened around a call. All of the bridge's are worded here.

mod guard;
mod network;
mod ssh;

use std::fmt;
use std::path::PathBuf;

use vmtool_base::text;
use vmtool_settings::config::Size;
use vmtool_settings::policy::Blocked;
use vmtool_share_fs::Rule;

pub use guard::{for_denials, held_paths};
pub use network::for_refusals;

use crate::network::refusal::Refusal;

/// Something that the model should know, which is added to a call's result.
#[derive(Debug)]
pub enum Note {
    /// The policy kept the call from running.
    Blocked(Blocked),
    /// One of the guard's rules denied access to these paths, which are safe to print.
    GuardDenied {
        rule: Rule,
        paths: Vec<String>,
    },
    /// Changes to these paths, which are safe to print, have been held for the user.
    Held {
        paths: String,
    },
    /// The user has accepted or dropped the held changes.
    HeldSettled {
        is_accepted: bool,
    },
    /// A write failed because the disk that holds this folder of vmtool's is full.
    StateDiskFull(PathBuf),
    /// The network refused these connections or requests, all for one reason.
    NetworkRefused(Vec<Refusal>),
    /// A command failed, and the secret of this name is a JSON Web Token, whose placeholder cannot be decoded.
    UndecodableToken(String),
    /// Git has made a commit or a tag without the signature that the user's config asks for, for this reason.
    Unsigned {
        what: &'static str,
        why: String,
    },
    /// The environment filter has dropped these variables, which the client wanted to add.
    VariablesDropped(Vec<String>),
    /// A command that asks git for a signature has failed, and git cannot sign for this reason.
    CannotSign(String),
    /// A command that uses Docker has failed, in a VM without a daemon.
    NoDocker,
    /// The VM is to have a Docker daemon, and lacks these programs.
    DockerMissing {
        programs: String,
        has_image: bool,
    },
    /// The host could not give the guest this kernel module or image.
    NotSupplied {
        what: String,
        cause: String,
    },
    /// The guest's kernel killed a process, in a VM with this much memory.
    OutOfMemory(Size),
    OutOfProcesses,
    VmReplaced(Replacement),
    /// This part of the guest's root has been replaced on the host, but running commands hold up the new VM.
    ToolchainWaits(String),
    /// The session's whole process was replaced, and the VM with it.
    SessionRestarted,
    /// A host file that the call mentions could not be copied into the guest.
    CopyFailed {
        name: String,
        cause: String,
    },
    /// The journal lacks some of what a call replaced. It is the current call unless another is named.
    NotUndoable {
        other_call: Option<String>,
    },
    /// A change was refused because the journal could not be written.
    JournalFailed {
        cause: String,
    },
    /// The user has undone these changes.
    Undone {
        summary: String,
    },
    /// These files, relative to the workspace, now hold `/workspace`. The workspace is at `host_path` on the host.
    StoredGuestPath {
        files: Vec<PathBuf>,
        host_path: PathBuf,
    },
    /// A git worktree was made at this guest path, which is in no share.
    WorktreeOnlyInGuest(PathBuf),
    /// `read` found a BMP image. A model provider that is sent one refuses the whole conversation.
    UnsupportedBitmap,
    /// vmtool could not run the call.
    CallFailed {
        cause: String,
    },
    /// A whole note that another vmtool process has worded.
    Forwarded(String),
}

impl fmt::Display for Note {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let message = match self {
            Self::Forwarded(note) => return formatter.write_str(note),
            Self::Blocked(Blocked { rule, detail }) => {
                let why = match *rule {
                    "allow-tools" => format!("this session may not use {detail}"),
                    _ => format!("it matches `{}`", text::excerpt(detail)),
                };
                format!("this call was not run, as {why} (rule {rule}). The user can change `{rule}` under [policy] in vmtool's config or the project's .vmtool.toml.")
            }
            Self::GuardDenied { rule, paths } => guard::describe(*rule, paths),
            Self::Held { paths } => format!("held {paths}: the change succeeded in the VM, and later calls see it. The user's machine may run such files, so its own stay as they are until the user accepts the change, with `/vmtool held` in Pi or `vmtool held`. Carry on, and do not work around this."),
            Self::HeldSettled { is_accepted: true } => "The user accepted the held changes, so their machine has them too.".to_owned(),
            Self::HeldSettled { is_accepted: false } => "The user dropped the held changes, so those files are again as on their machine. Read one again before you rely on it, and do not repeat the change unasked.".to_owned(),
            Self::StateDiskFull(folder) => format!("a write failed for lack of space in {} on the host, where vmtool keeps forks and held changes. The user can make room on that disk, for example with `vmtool fork rm` or `vmtool gc --all`.", text::one_line(&folder.to_string_lossy())),
            Self::NetworkRefused(group) => network::describe(group),
            Self::UndecodableToken(name) => network::describe_undecodable_token(name),
            Self::Unsigned { what, why } => format!("the {what} is unsigned, although the user's git signs such: {why}. Tell the user before it is pushed."),
            Self::VariablesDropped(names) => format!("the command did not get {}, which the environment filter dropped. The user can pass such a variable with --env when the session starts, or list it in `allow` under [env] in vmtool's config.", text::excerpt(&names.join(", "))),
            Self::CannotSign(why) => format!("git cannot sign in this VM: {why}."),
            Self::NoDocker => "this VM has no Docker daemon, and the host's is never shared. The user can give it one with --docker, or `docker = true` in vmtool's config, in a new session.".to_owned(),
            Self::DockerMissing { programs, has_image } => format!("{}.", describe_missing_docker(programs, *has_image)),
            Self::NotSupplied { what, cause } => format!("the host could not supply {what}: {cause}."),
            Self::OutOfMemory(memory) => format!("out of memory: a process of this command was killed, as the VM has only {memory}. The user can raise that with --memory, or `memory` in vmtool's config."),
            Self::OutOfProcesses => "out of processes: the command with the most processes was killed, with its background jobs. The limit grows with --memory, or `memory` in vmtool's config.".to_owned(),
            Self::VmReplaced(replacement) => replacement.to_string(),
            Self::ToolchainWaits(path) => format!("{path} was replaced on the host, and this VM cannot see the new one. A new VM will be started once no command or background job is running."),
            Self::SessionRestarted => "A new VM was started. Background jobs and files outside the workspace are gone, unless on a kept disk, which may lack the last writes.".to_owned(),
            Self::CopyFailed { name, cause } => format!("{name} could not be copied into the VM: {cause}"),
            Self::NotUndoable { other_call } => {
                let which = match other_call {
                    Some(call) => format!("call {}, with its background jobs,", text::excerpt(call)),
                    None => "this call".to_owned(),
                };
                format!("{which} cannot be undone in full: it replaced more than the journal can keep, or files that cannot be read. The user can raise `max-size` under [undo] in vmtool's config.")
            }
            Self::JournalFailed { cause } => format!("a change was refused, as the undo journal could not save what it replaces: {}. The user can make room with `vmtool gc --all`, or start a new session, if need be with --no-undo.", text::excerpt(cause)),
            Self::Undone { summary } => format!("The user put the files back to an earlier state. This is undone: {summary}. Read a file again before you rely on it."),
            Self::StoredGuestPath { files, host_path } => {
                let first = files.first().map(|file| text::excerpt(&file.to_string_lossy())).unwrap_or_default();
                let others = match files.len() {
                    0 | 1 => String::new(),
                    count => format!(" and {}", text::count(count - 1, "other file")),
                };
                let host_path = text::one_line(&host_path.to_string_lossy());
                format!("this call stored the path /workspace in {first}{others}, which will not work on the host, where the project is at {host_path}. The VM has that path too, so make them again from there. The user can start every command there with --workdir host.")
            }
            Self::WorktreeOnlyInGuest(path) => format!("the worktree {} is outside the workspace, so its files exist only in the VM, and uncommitted changes there are lost with it. Its commits do reach the user's repository. A worktree inside the workspace works on the host too.", text::excerpt(&path.to_string_lossy())),
            Self::UnsupportedBitmap => "Models do not take BMP images; convert it to PNG.".to_owned(),
            Self::CallFailed { cause } => cause.clone(),
        };
        write!(formatter, "[vmtool: {message}]")
    }
}

/// Says what to install for a Docker daemon. The user is told the same as the model.
pub fn describe_missing_docker(programs: &str, has_image: bool) -> String {
    let place = if has_image { "in the image" } else { "on the host, where their services need not run" };
    format!(
        "Docker cannot run in the VM, which lacks {programs}. Install Docker Engine and iptables {place}, or in the VM \
         with sudo. On Debian 13 the packages are docker.io, docker-cli, docker-buildx and docker-compose"
    )
}

/// Why a new VM was started, and what went with the old one. The user is told the same as the model.
#[derive(Debug, Clone)]
pub struct Replacement {
    pub reason: ReplaceReason,
    pub loss: Loss,
}

/// Why a VM can no longer serve its session.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ReplaceReason {
    Stopped,
    /// This shared folder has been moved, deleted or replaced on the host.
    ShareReplaced(String),
    /// This part of the guest's root has been replaced as a whole on the host.
    ToolchainReplaced(String),
    /// The host has made this folder of the guest's root private.
    FolderMadePrivate(String),
    /// The workspace is a subfolder of a repository, which now tracks files that the guest cannot see.
    NewTrackedFiles,
}

/// What became of the files that a stopped VM had outside its shares.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Loss {
    NoKeptDisk,
    KeptDiskFlushed,
    KeptDiskNotFlushed,
}

impl fmt::Display for Replacement {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let reason = match &self.reason {
            ReplaceReason::Stopped => "The VM had stopped".to_owned(),
            ReplaceReason::ShareReplaced(path) => format!("The folder {path} was moved or replaced on the host"),
            ReplaceReason::ToolchainReplaced(path) => format!("A toolchain was replaced on the host ({path})"),
            ReplaceReason::FolderMadePrivate(path) => format!("The folder {path} was made private on the host"),
            ReplaceReason::NewTrackedFiles => "The repository that contains the workspace has new files".to_owned(),
        };
        let loss = match self.loss {
            Loss::NoKeptDisk => "Background jobs and files outside the workspace are gone.",
            Loss::KeptDiskFlushed => "Background jobs and /tmp are gone. The kept disk was flushed first.",
            Loss::KeptDiskNotFlushed => {
                "Background jobs and /tmp are gone. The kept disk could not be flushed, so the files that were last \
                written to it may be missing or incomplete."
            }
        };
        write!(formatter, "{reason}, so a new VM was started. {loss}")
    }
}
