//! Runs the host's git in scratch repositories, which hold nothing but data.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use rustix::fs::{AtFlags, CWD};
use rustix::process::{Pid, Resource, Rlimit};
use vmtool_base::text;
use vmtool_share_fs::git_objects::ObjectFile;
use vmtool_share_fs::git_refs::is_object_id;
use vmtool_share_fs::git_scratch::{RepositoryFormat, ScratchRepository};
use vmtool_trace::OrTrace;

use super::folder::{Folder, MAX_LIST_SIZE};

/// What one run of git may use, in seconds and bytes. A crafted object could otherwise keep it busy for ever.
const LIMITS: [(Resource, u64); 2] = [(Resource::Cpu, 1800), (Resource::Data, 8 << 30)];
/// The most output that is read from one run of git.
const MAX_OUTPUT_SIZE: u64 = 256 << 20;
/// Turns off git's caches, which can name objects that are gone, and its housekeeping.
const BASE_CONFIG: &str = "[core]\ncommitGraph=false\nmultiPackIndex=false\nlogAllRefUpdates=false\n\
    [pack]\nuseBitmaps=false\n";

/// The host's git, and a folder for scratch repositories that no guest can write.
#[derive(Clone)]
pub struct Git {
    pub program: PathBuf,
    pub scratch_folder: PathBuf,
}

/// The settings of a git config file, by their names in lower case.
pub type Config = BTreeMap<String, String>;

impl Git {
    /// Creates an empty scratch repository.
    pub fn scratch(&self, format: RepositoryFormat) -> io::Result<Scratch> {
        let scratch = Scratch { files: ScratchRepository::new(&self.program, &self.scratch_folder, format)?, format };
        scratch.add_config(BASE_CONFIG)?;
        Ok(scratch)
    }

    /// Parses a git folder's config as data. Its includes are not followed.
    pub fn config_of(&self, folder: &Folder<'_>) -> io::Result<Config> {
        let scratch = self.scratch(RepositoryFormat::default())?;
        scratch.files.write("copy".as_ref(), &folder.read("config", MAX_LIST_SIZE)?.unwrap_or_default()[..])?;
        Ok(parse_config(&scratch.run(&["config", "--no-includes", "--null", "--list", "--file", "copy"], "")?))
    }

    /// Returns the settings of the system and of the user whose environment is `env`.
    pub fn user_config(&self, env: &BTreeMap<String, String>) -> io::Result<Config> {
        let scratch = self.scratch(RepositoryFormat::default())?;
        let mut command = scratch.files.command(&["config", "--null", "--list"], "")?;
        let is_about_config =
            |name: &str| matches!(name, "HOME" | "XDG_CONFIG_HOME") || name.starts_with("GIT_CONFIG_");
        command.env_remove("GIT_CONFIG_NOSYSTEM").envs(env.iter().filter(|(name, _)| is_about_config(name)));
        Ok(parse_config(&read_text(scratch.run_to_file(command)?)?))
    }
}

fn read_text(output: File) -> io::Result<String> {
    let mut bytes = Vec::new();
    output.take(MAX_OUTPUT_SIZE).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// Parses the output of `git config --null --list`.
fn parse_config(listed: &str) -> Config {
    let settings = listed.split_terminator('\0').map(|setting| setting.split_once('\n').unwrap_or((setting, "true")));
    settings.map(|(name, value)| (name.to_lowercase(), value.to_owned())).collect()
}

/// Returns the format of the objects in a repository that has `config`.
pub fn object_format(config: &Config) -> RepositoryFormat {
    let is_promisor = |name: &String| name.starts_with("remote.") && name.ends_with(".promisor");
    RepositoryFormat {
        is_sha256: config.get("extensions.objectformat").is_some_and(|format| format == "sha256"),
        is_reftable: false,
        is_partial_clone: config.contains_key("extensions.partialclone") || config.keys().any(is_promisor),
    }
}

/// Starts git with [`LIMITS`].
pub fn spawn(command: &mut Command) -> io::Result<Child> {
    let child = command.spawn()?;
    for (resource, most) in LIMITS {
        let limit = Some(rustix::process::getrlimit(resource).current.map_or(most, |own| own.min(most)));
        rustix::process::prlimit(Some(Pid::from_child(&child)), resource, Rlimit { current: limit, maximum: limit })
            .ok_or_trace("limit git's resources");
    }
    Ok(child)
}

/// Formats the input of a walk from `tip` that stops at the `known` objects.
pub fn range<'k>(tip: &str, known: impl IntoIterator<Item = &'k String>) -> String {
    known.into_iter().fold(format!("{tip}\n"), |input, id| input + "^" + id + "\n")
}

/// A scratch repository.
pub struct Scratch {
    pub files: ScratchRepository,
    pub format: RepositoryFormat,
}

impl Scratch {
    /// Appends trusted text to the config.
    pub fn add_config(&self, text: &str) -> io::Result<()> {
        let path = self.files.path().join("config");
        std::fs::write(&path, std::fs::read_to_string(&path)? + text)
    }

    /// Lets git read the objects of the host's git folder at `path`.
    pub fn borrow_objects(&self, path: &Path) -> io::Result<()> {
        // A symlink needs no quoting, whatever its target is called.
        self.files.link("borrowed".as_ref(), &path.join("objects"))?;
        self.files.write("objects/info/alternates".as_ref(), &b"../borrowed\n"[..])
    }

    /// Adds the object files of an untrusted git folder, except for those that `borrowed` has too.
    ///
    /// Each is opened first and then hard-linked or copied, so git never follows a path that a guest can change.
    pub fn add_objects(&self, from: &Folder<'_>, borrowed: Option<&Folder<'_>>) -> io::Result<()> {
        for name in from.walk("objects", |path| path.iter().count() == 2)? {
            let is_needed = match ObjectFile::at(&name) {
                Some(ObjectFile::Pack) => name.extension().is_some_and(|end| end == "pack" || end == "idx"),
                kind => kind.is_some(),
            };
            if !is_needed || borrowed.map(|host| host.kind(&name)).transpose()?.flatten().is_some() {
                continue;
            }
            let Some(file) = from.open(&name)? else { continue };
            let opened = format!("/proc/self/fd/{}", file.as_raw_fd());
            let link = |path: &Path| Ok(rustix::fs::linkat(CWD, &opened, CWD, path, AtFlags::SYMLINK_FOLLOW)?);
            self.files.create(&name, link).or_else(|_| self.files.write(&name, file))?;
        }
        Ok(())
    }

    /// Cuts the history off at the commits at which any of the `folders` does.
    pub fn copy_shallow_commits<'f, 'o: 'f>(
        &self,
        folders: impl IntoIterator<Item = &'f Folder<'o>>,
    ) -> io::Result<()> {
        let mut commits = String::new();
        for folder in folders {
            commits.extend(folder.lines("shallow")?.into_iter().filter(|id| self.is_id(id)).map(|id| id + "\n"));
        }
        if commits.is_empty() { Ok(()) } else { self.files.write("shallow".as_ref(), commits.as_bytes()) }
    }

    /// Whether `text` is an object id in this repository's format.
    pub fn is_id(&self, text: &str) -> bool {
        is_object_id(text) && (text.len() == 64) == self.format.is_sha256
    }

    /// Returns those of `ids` that the repository has.
    pub fn present<'i>(&self, ids: impl IntoIterator<Item = &'i String>) -> io::Result<BTreeSet<String>> {
        let input: String = ids.into_iter().filter(|id| self.is_id(id)).map(|id| format!("{id}\n")).collect();
        let answers = self.run(&["cat-file", "--batch-check=%(objectname) %(objecttype)"], &input)?;
        let present = answers.lines().filter_map(|line| line.split_once(' ')).filter(|(_, kind)| *kind != "missing");
        Ok(present.map(|(id, _)| id.to_owned()).collect())
    }

    /// Runs git, and returns its output as text.
    pub fn run(&self, arguments: &[&str], input: &str) -> io::Result<String> {
        read_text(self.run_to_file(self.files.command(arguments, input)?)?)
    }

    /// Runs a git `command`, and returns a file with its output. If git fails, the error has its first complaint.
    pub fn run_to_file(&self, mut command: Command) -> io::Result<File> {
        let mut output = tempfile::tempfile_in(self.files.path())?;
        let mut errors = tempfile::tempfile_in(self.files.path())?;
        let status = spawn(command.stdout(output.try_clone()?).stderr(errors.try_clone()?))?.wait()?;
        let name = command.get_args().next().unwrap_or_default().to_string_lossy();
        tracing::debug!("git {name} in a scratch repository: {status}");
        if status.success() {
            output.rewind()?;
            return Ok(output);
        }
        errors.rewind()?;
        let complaints = read_text(errors)?;
        let first = complaints.lines().find_map(|line| line.strip_prefix("error: ").or(line.strip_prefix("fatal: ")));
        let reason = first.map_or_else(|| status.to_string(), text::excerpt);
        Err(io::Error::other(format!("git {name} failed: {reason}")))
    }
}
