//! Finds everything that the host's git would run, obey or follow if it were started in one folder.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use rustix::fs::FileType;

use super::allowlist;
use super::config::{self, Setting};
use crate::guard::folded_path::FoldedPath;
use crate::guard::preview::{Preview, Resolution};
use crate::guard::rules::{Rule, Rules, Violation};
use crate::host::Identity;

/// The most paths that one scan resolves. A repository with more configs, pointers and hooks is uninspectable.
const MAX_RESOLUTIONS: usize = 1000;
/// The hooks folder that Husky sets up.
pub(super) const HUSKY_STUBS: &str = ".husky/_";
/// How deeply configs may include each other, as in git.
const MAX_INCLUDE_DEPTH: usize = 10;

/// Something that the user may have set up, but that the guest may not add.
///
/// It names its repository or pointer file by identity, so it compares equal after that has been moved.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Hazard {
    /// A file in a folder of hooks.
    Hook { repository: Identity, name: PathBuf, file: Option<Identity> },
    /// A setting that is not on the allowlist.
    Setting { repository: Identity, setting: Setting },
    /// A pointer that leads out of the writable shares.
    Escape { from: Identity, to: PathBuf },
    /// A file that cannot be read or parsed, or that could be written through another hard link.
    Opaque { owner: Identity, file: Option<Identity> },
}

/// What a file is to git, from the strictest role to the least strict.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum FileRole {
    Hook,
    Config,
    /// A file that names another folder: `.git`, `commondir` or `alternates`.
    Pointer,
}

/// What a scan of one repository has found.
#[derive(Default)]
pub(super) struct RepositoryScan {
    /// Every path that the result depends on.
    pub dependencies: BTreeSet<FoldedPath>,
    /// The hazards, each with the file that causes it.
    pub hazards: BTreeMap<Hazard, PathBuf>,
    pub git_folders: BTreeMap<Identity, PathBuf>,
    pub hook_folders: Vec<FoldedPath>,
    /// Where symlinks among the hooks lead.
    pub hook_targets: Vec<FoldedPath>,
    pub roles: HashMap<Identity, FileRole>,
    /// Whether it depends on writable files outside its folder, from which nothing leads back to it.
    pub depends_on_outside: bool,
}

impl Hazard {
    /// Returns the violation that it would be for the guest to add this hazard at `path`.
    pub fn violation(&self, path: &Path) -> Violation {
        let (rule, detail) = match self {
            Self::Hook { .. } => (Rule::GitHook, None),
            Self::Setting { setting, .. } => {
                (Rule::GitConfig, Some(String::from_utf8_lossy(&setting.key).into_owned()))
            }
            Self::Escape { to, .. } => (Rule::GitPointer, Some(to.to_string_lossy().into_owned())),
            Self::Opaque { .. } => (Rule::Uninspectable, None),
        };
        Violation { detail, ..rule.at(path) }
    }
}

/// Scans the repository that begins in `folder`. Returns `None` if git would find none there.
pub(super) fn scan(preview: Preview<'_>, rules: &Rules, folder: &Path) -> Option<RepositoryScan> {
    // Only the names count, since the files' content can change without another scan.
    let has = |name: &str| !matches!(preview.stat(&folder.join(name)), Ok(None));
    let is_checkout = has(".git");
    let is_git_folder = has("HEAD") && (has("commondir") || (has("objects") && has("refs")));
    if !is_checkout && !is_git_folder {
        return None;
    }
    let owner = preview.stat(folder).ok()??.identity;
    let mut scanner = Scanner { preview, rules, folder, owner, resolutions: 0, result: RepositoryScan::default() };
    scanner.result.dependencies.extend(folder.ancestors().map(FoldedPath::new));
    scanner.result.dependencies.extend(super::MARKERS.map(|name| FoldedPath::new(folder.join(name))));
    if is_checkout {
        scanner.scan_checkout();
    }
    if is_git_folder {
        scanner.scan_repository(folder, folder);
    }
    Some(scanner.result)
}

/// The state of one scan.
struct Scanner<'a> {
    preview: Preview<'a>,
    rules: &'a Rules,
    folder: &'a Path,
    /// The git folder that is being scanned, or `folder` until one is found. Hazards are attributed to it.
    owner: Identity,
    /// How many paths have been resolved.
    resolutions: usize,
    result: RepositoryScan,
}

/// The paths that a repository's configs name.
#[derive(Default)]
struct ConfiguredPaths {
    /// The values of `core.hooksPath`.
    hook_folders: Vec<PathBuf>,
    /// The values of `core.worktree`, each with the config that sets it.
    worktrees: Vec<(PathBuf, PathBuf)>,
}

/// Reads a path from a pointer file as git does: up to the first NUL, or else without the line ends at its end.
fn parse_pointer_path(bytes: &[u8]) -> &Path {
    let line = bytes.split(|byte| *byte == 0).next().unwrap_or_default();
    let end = if line.len() < bytes.len() {
        line.len()
    } else {
        line.iter().rposition(|byte| !b"\r\n".contains(byte)).map_or(0, |last| last + 1)
    };
    Path::new(OsStr::from_bytes(&line[..end]))
}

impl Scanner<'_> {
    fn add_opaque(&mut self, path: &Path, file: Option<Identity>) {
        self.result.hazards.insert(Hazard::Opaque { owner: self.owner, file }, path.to_owned());
    }

    fn add_escape(&mut self, from: Identity, to: &Path, source_file: &Path) {
        self.result.hazards.insert(Hazard::Escape { from, to: to.to_owned() }, source_file.to_owned());
    }

    /// Resolves `path` from `base`, and records the paths on the way as dependencies.
    fn resolve(&mut self, base: &Path, path: &Path) -> Resolution {
        self.resolutions += 1;
        let resolution = match self.resolutions {
            ..MAX_RESOLUTIONS => self.preview.resolve(base, path),
            _ => Resolution { end: base.to_owned(), is_blocked: true, ..Resolution::default() },
        };
        if resolution.is_blocked {
            self.add_opaque(&base.join(path), None);
        }
        for visited in resolution.visited.iter().filter(|visited| self.preview.disk.is_writable(visited)) {
            self.result.depends_on_outside |= !visited.starts_with(self.folder) && !self.folder.starts_with(visited);
            self.result.dependencies.insert(FoldedPath::new(visited));
        }
        resolution
    }

    /// Follows `path`, which the file `pointer` names, and records a hazard if it leaves the writable shares.
    ///
    /// Returns where it leads, if that is a folder that the guard can inspect.
    fn follow(&mut self, (from, pointer): (Identity, &Path), base: &Path, path: &Path) -> Option<PathBuf> {
        let resolution = self.resolve(base, path);
        // A path below the guest's name for the workspace is harmless, as long as it leads nowhere on the host.
        let is_guest_spelling = resolution.stat.is_none()
            && resolution.links.is_empty()
            && !path.components().any(|part| part == Component::ParentDir)
            && self.rules.guest_workspace.as_ref().is_some_and(|workspace| resolution.end.starts_with(workspace));
        if resolution.is_blocked {
            self.add_escape(from, &base.join(path), pointer);
        } else if !self.preview.disk.is_writable(&resolution.end) && !is_guest_spelling {
            self.add_escape(from, &resolution.end, pointer);
        }
        // Such a pointer gets the host's spelling after the call. So the hooks behind it must be held from the start.
        let resolution =
            if is_guest_spelling && self.rules.hold { self.resolve_on_host(&resolution.end)? } else { resolution };
        let is_folder = resolution.stat.is_some_and(|stat| stat.identity.is_folder());
        (is_folder && self.preview.disk.is_shared(&resolution.end)).then_some(resolution.end)
    }

    /// Resolves a path below the guest's name for the workspace, which is the first share.
    fn resolve_on_host(&mut self, path: &Path) -> Option<Resolution> {
        let rest = path.strip_prefix(self.rules.guest_workspace.as_ref()?).ok()?;
        Some(self.resolve(&self.preview.disk.roots.first()?.path, rest))
    }

    /// Reads a config or a pointer file, and returns its identity, its resolved path and its content.
    fn read(&mut self, base: &Path, path: &Path, role: FileRole) -> Option<(Identity, PathBuf, Vec<u8>)> {
        let resolution = self.resolve(base, path);
        if !self.preview.disk.is_shared(&resolution.end) {
            self.add_escape(self.owner, &resolution.end, &base.join(path));
            return None;
        }
        let stat = resolution.stat?;
        self.result.roles.entry(stat.identity).or_insert(role);
        let content = self.preview.read(&resolution.end);
        if content.is_err() || stat.links > 1 {
            self.add_opaque(&resolution.end, Some(stat.identity));
        }
        Some((stat.identity, resolution.end, content.ok()?))
    }

    /// Follows the folder's `.git`, which is a folder, a symlink or a pointer file, and scans the repository there.
    fn scan_checkout(&mut self) -> Option<()> {
        let name = Path::new(".git");
        let pointer = self.folder.join(".git");
        let is_file = self.resolve(self.folder, name).stat.is_some_and(|stat| !stat.identity.is_folder());
        let git_folder = if is_file {
            let (file, _, content) = self.read(self.folder, name, FileRole::Pointer)?;
            self.follow((file, &pointer), self.folder, parse_pointer_path(content.strip_prefix(b"gitdir: ")?))?
        } else {
            let link = self.preview.stat(&pointer).ok()??.identity;
            self.follow((link, &pointer), self.folder, name)?
        };
        self.scan_repository(&git_folder, self.folder)
    }

    /// Scans a git folder and its common folder. Hooks run in `working_folder`, to which `core.hooksPath` is relative.
    fn scan_repository(&mut self, git_folder: &Path, working_folder: &Path) -> Option<()> {
        let common = self.read(git_folder, "commondir".as_ref(), FileRole::Pointer);
        let common = common.and_then(|(file, pointer, content)| {
            self.follow((file, &pointer), git_folder, parse_pointer_path(&content))
        });
        let common = common.as_deref().unwrap_or(git_folder);

        let mut configured =
            ConfiguredPaths { hook_folders: self.rules.hooks_paths.clone(), ..ConfiguredPaths::default() };
        // The git folder's own files count too, since git would use them if its `commondir` were removed.
        for folder in [git_folder].into_iter().chain((common != git_folder).then_some(common)) {
            self.owner = self.preview.stat(folder).ok()??.identity;
            self.result.git_folders.insert(self.owner, folder.to_owned());
            self.scan_config(folder, "config".as_ref(), &mut configured, 0);
            if folder == git_folder {
                self.scan_config(folder, "config.worktree".as_ref(), &mut configured, 0);
            }
            self.scan_hooks(folder, "hooks".as_ref());
            self.scan_alternates(folder);
        }

        let mut working_folders = BTreeSet::from([working_folder.to_owned()]);
        for (worktree, config) in &configured.worktrees {
            // A linked worktree ignores `core.worktree` in the common config.
            if common != git_folder && config.parent() == Some(common) {
                continue;
            }
            let Some(worktree) = self.follow((self.owner, config), git_folder, worktree) else { continue };
            // With such a worktree, a checkout on the host would write hooks.
            if worktree.starts_with(common) || FoldedPath::is_named(&worktree, &[".git", "hooks"]) {
                self.add_escape(self.owner, &worktree, config);
            }
            working_folders.insert(worktree);
        }
        for base in &working_folders {
            for path in &configured.hook_folders {
                self.scan_hooks(base, path);
            }
        }
        Some(())
    }

    /// Scans a config and those that it includes, and adds the paths that they name to `configured`.
    fn scan_config(&mut self, base: &Path, path: &Path, configured: &mut ConfiguredPaths, depth: usize) {
        let Some((file, real, content)) = self.read(base, path, FileRole::Config) else { return };
        let (settings, is_valid) = config::parse(&content);
        if !is_valid {
            self.add_opaque(&real, Some(file));
        }
        for setting in settings {
            let value = Path::new(OsStr::from_bytes(setting.value.as_deref().unwrap_or_default()));
            let expanded =
                || value.strip_prefix("~").map_or_else(|_| value.to_owned(), |rest| self.rules.home.join(rest));
            match allowlist::split(&String::from_utf8_lossy(&setting.key)) {
                _ if value.as_os_str().is_empty() => {}
                Some(("core", None, "hookspath")) => configured.hook_folders.push(expanded()),
                Some(("core", None, "worktree")) => configured.worktrees.push((value.to_owned(), real.clone())),
                // The condition of `includeIf` is ignored, since it may become true.
                Some(("include", None, "path") | ("includeif", Some(_), "path")) if depth < MAX_INCLUDE_DEPTH => {
                    self.scan_config(base, &path.with_file_name("").join(expanded()), configured, depth + 1);
                }
                _ => {}
            }
            if !allowlist::is_allowed(&setting, &self.rules.allow_git_config) {
                self.result.hazards.insert(Hazard::Setting { repository: self.owner, setting }, real.clone());
            }
        }
    }

    /// Follows each object store that the repository borrows from.
    fn scan_alternates(&mut self, git_folder: &Path) {
        let Some((file, pointer, content)) =
            self.read(git_folder, "objects/info/alternates".as_ref(), FileRole::Pointer)
        else {
            return;
        };
        let objects = self.resolve(git_folder, "objects".as_ref()).end;
        for line in content.split(|byte| *byte == b'\n').filter(|line| !line.is_empty() && !line.starts_with(b"#")) {
            // A quoted path has escapes, which are not decoded here.
            if line.starts_with(b"\"") {
                self.add_opaque(&pointer, Some(file));
            }
            self.follow((file, &pointer), &objects, parse_pointer_path(line));
        }
    }

    /// Records each file in a folder of hooks as a hazard, except for those that git never runs.
    fn scan_hooks(&mut self, base: &Path, path: &Path) {
        let resolution = self.resolve(base, path);
        if !self.preview.disk.is_shared(&resolution.end) {
            if let Some(link) = resolution.links.first() {
                self.add_escape(self.owner, &resolution.end, link);
            }
            return;
        }
        let is_folder = resolution.stat.is_some_and(|stat| stat.identity.is_folder());
        // Husky's hooks are stubs that run the files of the same names one folder up.
        let folder = resolution
            .end
            .parent()
            .filter(|_| is_folder && resolution.end.ends_with(HUSKY_STUBS))
            .unwrap_or(&resolution.end);
        self.result.hook_folders.push(FoldedPath::new(folder));
        if !is_folder {
            return;
        }
        let Ok(entries) = self.preview.walk(folder, |_| true) else {
            return self.add_opaque(folder, resolution.stat.map(|stat| stat.identity));
        };
        for entry in entries {
            let (Ok(name), Some(parent)) = (entry.path.strip_prefix(folder), entry.path.parent()) else { continue };
            if is_never_run(name) {
                continue;
            }
            let hook = self.resolve(parent, entry.path.file_name().unwrap_or_default().as_ref());
            let file = hook.stat.map(|stat| stat.identity);
            if entry.kind == FileType::Symlink {
                self.result.hook_targets.push(FoldedPath::new(&hook.end));
            }
            self.result.roles.extend(file.map(|file| (file, FileRole::Hook)));
            self.result
                .hazards
                .insert(Hazard::Hook { repository: self.owner, name: name.to_owned(), file }, entry.path.clone());
        }
    }
}

/// Returns whether `name`, which is relative to a folder of hooks, is a file that new repositories have there and git
/// never runs: a sample, or gitoxide's link to the manual.
pub(super) fn is_never_run(name: &Path) -> bool {
    let is_sample = name.iter().count() == 1 && name.extension().is_some_and(|extension| extension == "sample");
    is_sample || name == Path::new("docs.url")
}
