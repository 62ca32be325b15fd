//! Finds all that the host's git would run, obey or follow if it were started in one folder.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use rustix::fs::FileType;

use super::allowlist;
use super::config::{self, Setting};
use crate::guard::key::Key;
use crate::guard::outlook::{Outlook, Trace};
use crate::guard::rules::{Breach, Rule, Rules};
use crate::host::Identity;

/// With more configs, pointers and hooks than this, a repository cannot be judged.
const MAX_TRACES: usize = 1000;
/// As in git.
const MAX_INCLUDE_DEPTH: usize = 10;

/// Something that the user may have set up, but the guest may not. It names its repository or pointer by identity,
/// and so stays the same when that is moved.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Hazard {
    Hook {
        repository: Identity,
        name: PathBuf,
        file: Option<Identity>,
    },
    Setting {
        repository: Identity,
        setting: Setting,
    },
    Escape {
        from: Identity,
        to: PathBuf,
    },
    /// A file that cannot be read, or could be written under another name.
    Opaque {
        owner: Identity,
        file: Option<Identity>,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Hook,
    Config,
    Pointer,
}

#[derive(Default)]
pub(super) struct Survey {
    /// Every path that the outcome depends on.
    pub consulted: BTreeSet<Key>,
    /// Each with the file at fault.
    pub hazards: BTreeMap<Hazard, PathBuf>,
    pub git_folders: BTreeMap<Identity, PathBuf>,
    pub hook_folders: Vec<Key>,
    /// Where symlinks among the hooks lead.
    pub hook_targets: Vec<Key>,
    pub roles: HashMap<Identity, Role>,
    /// It depends on writable files outside its folder, from which nothing leads back to it.
    pub reaches_out: bool,
}

impl Hazard {
    pub fn breach(&self, path: &Path) -> Breach {
        let (rule, detail) = match self {
            Self::Hook { .. } => (Rule::GitHook, None),
            Self::Setting { setting, .. } => {
                (Rule::GitConfig, Some(String::from_utf8_lossy(&setting.key).into_owned()))
            }
            Self::Escape { to, .. } => (Rule::GitPointer, Some(to.to_string_lossy().into_owned())),
            Self::Opaque { .. } => (Rule::Uninspectable, None),
        };
        Breach { detail, ..rule.at(path) }
    }
}

/// `None` if git would find no repository that begins in `folder`.
pub(super) fn survey(outlook: Outlook<'_>, rules: &Rules, folder: &Path) -> Option<Survey> {
    // By their names alone, since what they hold can change without our asking again.
    let has = |name: &str| !matches!(outlook.entry(&folder.join(name)), Ok(None));
    let (is_checkout, is_git_folder) =
        (has(".git"), has("HEAD") && (has("commondir") || (has("objects") && has("refs"))));
    let owner = (is_checkout || is_git_folder).then(|| outlook.entry(folder).ok()?)??.identity;
    let mut surveyor = Surveyor { outlook, rules, folder, owner, traces: 0, found: Survey::default() };
    surveyor.found.consulted.extend(folder.ancestors().map(Key::of));
    surveyor.found.consulted.extend(super::MARKERS.map(|name| Key::of(folder.join(name))));
    if is_checkout {
        surveyor.checkout();
    }
    if is_git_folder {
        surveyor.repository(folder, folder);
    }
    Some(surveyor.found)
}

struct Surveyor<'a> {
    outlook: Outlook<'a>,
    rules: &'a Rules,
    folder: &'a Path,
    /// The repository at hand, or else the folder.
    owner: Identity,
    traces: usize,
    found: Survey,
}

/// The paths that a repository's configs name, each with the config.
#[derive(Default)]
struct Named {
    hook_folders: Vec<PathBuf>,
    worktrees: Vec<(PathBuf, PathBuf)>,
}

fn path_in(bytes: &[u8]) -> &Path {
    let line = bytes.split(|byte| *byte == 0).next().unwrap_or_default();
    let end = if line.len() < bytes.len() {
        line.len()
    } else {
        line.iter().rposition(|byte| !b"\r\n".contains(byte)).map_or(0, |last| last + 1)
    };
    Path::new(OsStr::from_bytes(&line[..end]))
}

impl Surveyor<'_> {
    fn opaque(&mut self, path: &Path, file: Option<Identity>) {
        self.found.hazards.insert(Hazard::Opaque { owner: self.owner, file }, path.to_owned());
    }

    fn escape(&mut self, from: Identity, to: &Path, culprit: &Path) {
        self.found.hazards.insert(Hazard::Escape { from, to: to.to_owned() }, culprit.to_owned());
    }

    fn trace(&mut self, base: &Path, path: &Path) -> Trace {
        self.traces += 1;
        let trace = match self.traces {
            ..MAX_TRACES => self.outlook.trace(base, path),
            _ => Trace { end: base.to_owned(), is_blocked: true, ..Trace::default() },
        };
        if trace.is_blocked {
            self.opaque(&base.join(path), None);
        }
        for step in trace.steps.iter().filter(|step| self.outlook.disk.is_writable(step)) {
            self.found.reaches_out |= !step.starts_with(self.folder) && !self.folder.starts_with(step);
            self.found.consulted.insert(Key::of(step));
        }
        trace
    }

    /// Where `pointer` leads by saying `path`, if that is a folder that we can look into.
    fn follow(&mut self, (from, pointer): (Identity, &Path), base: &Path, path: &Path) -> Option<PathBuf> {
        let trace = self.trace(base, path);
        // On the host this leads nowhere, unless something else has that name there.
        let is_guest_spelling = trace.entry.is_none()
            && trace.links.is_empty()
            && !path.components().any(|part| part == Component::ParentDir)
            && self.rules.guest_workspace.as_ref().is_some_and(|workspace| trace.end.starts_with(workspace));
        if trace.is_blocked {
            self.escape(from, &base.join(path), pointer);
        } else if !self.outlook.disk.is_writable(&trace.end) && !is_guest_spelling {
            self.escape(from, &trace.end, pointer);
        }
        let is_folder = trace.entry.is_some_and(|entry| entry.identity.is_folder());
        (is_folder && self.outlook.disk.is_shared(&trace.end)).then_some(trace.end)
    }

    /// The identity, real path and content of a file that is judged by its content.
    fn read(&mut self, base: &Path, path: &Path, role: Role) -> Option<(Identity, PathBuf, Vec<u8>)> {
        let trace = self.trace(base, path);
        if !self.outlook.disk.is_shared(&trace.end) {
            self.escape(self.owner, &trace.end, &base.join(path));
            return None;
        }
        let entry = trace.entry?;
        self.found.roles.entry(entry.identity).or_insert(role);
        let content = self.outlook.read(&trace.end);
        if content.is_err() || entry.links > 1 {
            self.opaque(&trace.end, Some(entry.identity));
        }
        Some((entry.identity, trace.end, content.ok()?))
    }

    fn checkout(&mut self) -> Option<()> {
        let (name, pointer) = (Path::new(".git"), self.folder.join(".git"));
        let is_file = self.trace(self.folder, name).entry.is_some_and(|entry| !entry.identity.is_folder());
        let git_folder = if is_file {
            let (file, _, content) = self.read(self.folder, name, Role::Pointer)?;
            self.follow((file, &pointer), self.folder, path_in(content.strip_prefix(b"gitdir: ")?))?
        } else {
            let link = self.outlook.entry(&pointer).ok()??.identity;
            self.follow((link, &pointer), self.folder, name)?
        };
        self.repository(&git_folder, self.folder)
    }

    /// Hooks run in `working_folder`, from which a relative `core.hooksPath` counts.
    fn repository(&mut self, git_folder: &Path, working_folder: &Path) -> Option<()> {
        let common = self.read(git_folder, "commondir".as_ref(), Role::Pointer);
        let common =
            common.and_then(|(file, pointer, content)| self.follow((file, &pointer), git_folder, path_in(&content)));
        let common = common.as_deref().unwrap_or(git_folder);

        let mut named = Named { hook_folders: self.rules.hooks_paths.clone(), ..Named::default() };
        // The folder's own files count too, as they would once its `commondir` were removed.
        for folder in [git_folder].into_iter().chain((common != git_folder).then_some(common)) {
            self.owner = self.outlook.entry(folder).ok()??.identity;
            self.found.git_folders.insert(self.owner, folder.to_owned());
            self.config(folder, "config".as_ref(), &mut named, 0);
            if folder == git_folder {
                self.config(folder, "config.worktree".as_ref(), &mut named, 0);
            }
            self.hooks(folder, "hooks".as_ref());
            self.alternates(folder);
        }

        let mut working_folders = BTreeSet::from([working_folder.to_owned()]);
        for (worktree, config) in &named.worktrees {
            // A linked worktree ignores what the shared config says of this.
            if common != git_folder && config.parent() == Some(common) {
                continue;
            }
            let Some(worktree) = self.follow((self.owner, config), git_folder, worktree) else { continue };
            // A checkout on the host would write hooks there.
            if worktree.starts_with(common) || Key::is_named(&worktree, &[".git", "hooks"]) {
                self.escape(self.owner, &worktree, config);
            }
            working_folders.insert(worktree);
        }
        for base in &working_folders {
            named.hook_folders.iter().for_each(|path| self.hooks(base, path));
        }
        Some(())
    }

    fn config(&mut self, base: &Path, path: &Path, named: &mut Named, depth: usize) {
        let Some((file, real, content)) = self.read(base, path, Role::Config) else { return };
        let (settings, is_whole) = config::parse(&content);
        if !is_whole {
            self.opaque(&real, Some(file));
        }
        for setting in settings {
            let value = Path::new(OsStr::from_bytes(setting.value.as_deref().unwrap_or_default()));
            let expanded =
                || value.strip_prefix("~").map_or_else(|_| value.to_owned(), |rest| self.rules.home.join(rest));
            match allowlist::split(&String::from_utf8_lossy(&setting.key)) {
                _ if value.as_os_str().is_empty() => {}
                Some(("core", None, "hookspath")) => named.hook_folders.push(expanded()),
                Some(("core", None, "worktree")) => named.worktrees.push((value.to_owned(), real.clone())),
                // Whatever the condition, which may come true.
                Some(("include", None, "path") | ("includeif", Some(_), "path")) if depth < MAX_INCLUDE_DEPTH => {
                    self.config(base, &path.with_file_name("").join(expanded()), named, depth + 1);
                }
                _ => {}
            }
            if !allowlist::is_allowed(&setting, &self.rules.allow_git_config) {
                self.found.hazards.insert(Hazard::Setting { repository: self.owner, setting }, real.clone());
            }
        }
    }

    fn alternates(&mut self, git_folder: &Path) {
        let Some((file, pointer, content)) = self.read(git_folder, "objects/info/alternates".as_ref(), Role::Pointer)
        else {
            return;
        };
        let objects = self.trace(git_folder, "objects".as_ref()).end;
        for line in content.split(|byte| *byte == b'\n').filter(|line| !line.is_empty() && !line.starts_with(b"#")) {
            if line.starts_with(b"\"") {
                self.opaque(&pointer, Some(file));
            }
            self.follow((file, &pointer), &objects, path_in(line));
        }
    }

    fn hooks(&mut self, base: &Path, path: &Path) {
        let trace = self.trace(base, path);
        if !self.outlook.disk.is_shared(&trace.end) {
            trace.links.first().inspect(|link| self.escape(self.owner, &trace.end, link));
            return;
        }
        let is_folder = trace.entry.is_some_and(|entry| entry.identity.is_folder());
        // Husky's hooks are stubs that run their namesakes one folder up.
        let folder = trace.end.parent().filter(|_| is_folder && trace.end.ends_with(".husky/_")).unwrap_or(&trace.end);
        self.found.hook_folders.push(Key::of(folder));
        let Ok(entries) = is_folder.then(|| self.outlook.walk(folder, |_| true)).transpose() else {
            return self.opaque(folder, trace.entry.map(|entry| entry.identity));
        };
        for entry in entries.into_iter().flatten() {
            let (Ok(name), Some(parent)) = (entry.path.strip_prefix(folder), entry.path.parent()) else { continue };
            if is_sample(name) {
                continue;
            }
            let hook = self.trace(parent, entry.path.file_name().unwrap_or_default().as_ref());
            let file = hook.entry.map(|entry| entry.identity);
            if entry.kind == FileType::Symlink {
                self.found.hook_targets.push(Key::of(&hook.end));
            }
            self.found.roles.extend(file.map(|file| (file, Role::Hook)));
            self.found
                .hazards
                .insert(Hazard::Hook { repository: self.owner, name: name.to_owned(), file }, entry.path.clone());
        }
    }
}

/// `name` is relative to a folder of hooks.
pub(super) fn is_sample(name: &Path) -> bool {
    name.iter().count() == 1 && name.extension().is_some_and(|extension| extension == "sample")
}
