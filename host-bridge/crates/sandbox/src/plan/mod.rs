//! Decides which parts of the host a guest sees, and at which paths.

mod git_config;
mod git_keys;
pub mod git_remote;
pub mod git_settings;
mod git_signing;
mod guard_rules;
pub mod guest_dirs;
pub mod host_view;
mod installs;
mod overlays;
mod root;
mod system;
mod tracked;
mod user_files;

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use vmtool_base::user::canonical_so_far;
use vmtool_egress::control::{GATEWAY_ADDRESS, GUEST_ADDRESS};
use vmtool_protocol::bytes::Bytes;
use vmtool_protocol::setup::{self, Setup, WORKSPACE};
use vmtool_settings::Settings;
use vmtool_settings::git_layout::{self, GitLayout};
use vmtool_settings::host_tools::{Cache, CacheFinder, HostTools};
use vmtool_settings::project_tools::ProjectTools;
use vmtool_settings::workdir::Caller;
use vmtool_share_fs::Rules;
use vmtool_vmm::control::ShareSpec;

pub use git_config::{GitLogin, GitOverSsh};
pub use git_signing::GitSigning;
pub use tracked::TrackedFiles;
pub use user_files::GuestCredentials;

use git_settings::GitSettings;
use installs::InstallSettings;
use system::SystemPlan;

/// The number of the workspace's share.
const WORKSPACE_SHARE: usize = 0;

/// All that one VM gets of the host's files.
pub struct SharePlan {
    /// The system folders and toolchains that make up the guest's root.
    pub tools: HostTools,
    pub system: SystemPlan,
    /// The package caches in the guest's root.
    pub caches: Vec<Cache>,
    pub installs: InstallSettings,
    /// The shares, by number. The workspace comes first.
    pub shares: Vec<ShareSpec>,
    /// The number of the share of a linked worktree's or a submodule's repository.
    git_share: Option<usize>,
    /// Whether a command's change to an agent file is held, and not refused.
    holds: bool,
    /// Where the guest mounts them, parents first.
    pub mounts: Vec<setup::Mount>,
    /// The symlinks that the guest makes: the link, then its target.
    links: Vec<(String, String)>,
    git: GitSettings,
    /// The host paths that no share shows.
    pub hidden: Vec<PathBuf>,
    /// If the workspace is a subfolder of a checkout, the tracked files in the rest of that checkout.
    pub tracked: Option<TrackedFiles>,
    /// Notices for the user, such as that git will not work.
    pub notices: Vec<String>,
}

/// How the guest reaches the workspace at `/workspace`.
enum WorkspaceAccess {
    Mount,
    /// By a symlink to its host path. Git works from the real path of its folder, and has to find the repository
    /// relative to that.
    Symlink,
}

impl WorkspaceAccess {
    /// Chooses for a workspace whose `.git` points at a repository, by a relative path or an absolute one.
    fn for_pointer(is_relative: bool) -> Self {
        if is_relative { Self::Symlink } else { Self::Mount }
    }
}

fn path_text(path: &Path) -> String {
    path.to_string_lossy().into_owned()
}

impl SharePlan {
    /// Makes the plan from the settings and the host's current state. It blocks, and may run git.
    pub fn new(settings: &Settings) -> Self {
        let workspace = settings.workspace();
        let tools = host_view::tools(settings);
        let layout = git_layout::detect(workspace, &canonical_so_far(&settings.user().home));
        let mut plan = Self {
            system: SystemPlan::new(settings, &tools.system),
            tools,
            caches: Vec::new(),
            installs: InstallSettings::default(),
            shares: Vec::new(),
            git_share: None,
            holds: settings.guard().holds_changes(),
            mounts: Vec::new(),
            links: Vec::new(),
            hidden: host_view::hidden_paths(settings),
            tracked: None,
            git: GitSettings::read(settings),
            notices: settings.notices().to_vec(),
        };
        // The workspace is also mounted at its host path, unless that is `/`, where it would cover the guest's root.
        let at_host_path = workspace.parent().is_some().then_some(workspace);
        plan.add_share(whole_folder(workspace, !settings.read_only()), at_host_path);
        plan.add_caches(settings, &layout);
        match plan.share_repository(settings, layout) {
            _ if !settings.has_workspace_path() => {}
            WorkspaceAccess::Symlink => plan.links.push((WORKSPACE.to_owned(), path_text(workspace))),
            WorkspaceAccess::Mount if workspace == Path::new(WORKSPACE) => {}
            WorkspaceAccess::Mount => plan.mount_workspace(settings),
        }
        for mount in settings.mounts() {
            let at = mount.guest.as_deref().unwrap_or(&mount.host);
            // A single file is shared as its folder, in which nothing else is shown.
            let folder = match mount.host.parent() {
                Some(parent) if mount.host.is_file() => parent,
                _ => &mount.host,
            };
            plan.add_share(
                ShareSpec { shown: vec![mount.host.clone()], ..whole_folder(folder, mount.writable) },
                Some(at),
            );
        }
        plan.mounts.sort_by(|a, b| Path::new(&a.at).cmp(Path::new(&b.at)));
        plan.notices.extend(host_view::toolchain_notices(settings, &plan.tools));
        plan
    }

    /// Adds the package caches of the tools that the project uses, and the settings with which the guest installs.
    fn add_caches(&mut self, settings: &Settings, layout: &GitLayout) {
        let top = if let GitLayout::Subfolder { top, .. } = layout { Some(&**top) } else { None };
        let project = ProjectTools::detect(settings.workspace(), top);
        let user = settings.user();
        let finder =
            CacheFinder::new(&user.env, &user.home, settings.guest_controlled(), settings.workspace(), &project);
        self.installs = InstallSettings::new(settings, finder.pnpm_store().as_deref());
        if settings.shares_caches() && settings.image().is_none() {
            self.caches = finder.caches();
        }
        // A folder that the user has named is shared whole.
        let named: Vec<_> = settings.toolchains().iter().map(|folder| canonical_so_far(folder)).collect();
        self.caches.retain(|cache| !named.iter().any(|folder| cache.folder.starts_with(folder)));
        for cache in &self.caches {
            self.links.extend(cache.default_folder.iter().map(|link| (path_text(link), path_text(&cache.folder))));
        }
    }

    /// Mounts the workspace at `/workspace`.
    fn mount_workspace(&mut self, settings: &Settings) {
        // A host path below /workspace cannot be mounted there too: that would make folders in the project.
        if settings.workspace().starts_with(WORKSPACE) {
            self.mounts.retain(|mount| mount.share != WORKSPACE_SHARE);
        }
        self.mounts.push(setup::Mount {
            share: WORKSPACE_SHARE,
            file: None,
            at: WORKSPACE.to_owned(),
            writable: !settings.read_only(),
        });
    }

    /// Adds a share without the hidden paths in it, and mounts it at `at` if that is given.
    fn add_share(&mut self, mut share: ShareSpec, at: Option<&Path>) {
        for hidden in &self.hidden {
            if hidden.starts_with(&share.path) {
                share.hidden.push(hidden.clone());
            } else if share.path.starts_with(hidden) {
                share.hidden.push(share.path.clone());
            }
        }
        if let Some(at) = at {
            self.mounts.push(setup::Mount {
                share: self.shares.len(),
                file: share.single_file().and_then(Path::file_name).map(|name| path_text(name.as_ref())),
                at: path_text(at),
                writable: share.writable,
            });
        }
        self.shares.push(share);
    }

    /// Shares what git needs from outside the workspace, or adds a notice if git cannot work.
    fn share_repository(&mut self, settings: &Settings, layout: GitLayout) -> WorkspaceAccess {
        let workspace = settings.workspace();
        let is_mounted = |folder: &Path| {
            settings
                .mounts()
                .iter()
                .any(|mount| folder.starts_with(&mount.host) && mount.guest.as_ref() == Some(&mount.host))
        };
        if layout != GitLayout::SelfContained && workspace.starts_with(WORKSPACE) && settings.has_workspace_path() {
            self.notices.push(format!("git will not work in the VM: the repository is outside {}, but under /workspace, which the VM uses for the workspace itself; use --workdir host, or start in the repository's top folder", workspace.display()));
            return WorkspaceAccess::Mount;
        }
        match layout {
            GitLayout::SelfContained => WorkspaceAccess::Mount,
            GitLayout::Linked { git_folder, is_relative } => {
                // A fork has its own state of the repository, which covers the one in a mount of a folder above.
                let is_covered = match settings.fork() {
                    Some(_) => settings.mounts().iter().any(|mount| mount.guest.as_ref() == Some(&git_folder)),
                    None => is_mounted(&git_folder),
                };
                if !is_covered {
                    self.git_share = Some(self.shares.len());
                    self.add_share(whole_folder(&git_folder, !settings.read_only()), Some(&git_folder));
                }
                WorkspaceAccess::for_pointer(is_relative)
            }
            GitLayout::Unconfirmed { target, is_relative } if is_mounted(&target) => {
                WorkspaceAccess::for_pointer(is_relative)
            }
            GitLayout::Unconfirmed { target, .. } => {
                let target = vmtool_base::text::one_line(&path_text(&target));
                let access = if settings.fork().is_some() { "ro" } else { "rw" };
                self.notices.push(format!("git will not work in the VM: .git points at {target}, which does not point back. If that is this project's repository, share it with --mount {target}:{access}"));
                WorkspaceAccess::Mount
            }
            GitLayout::Subfolder { top, .. } if is_mounted(&top) => WorkspaceAccess::Symlink,
            GitLayout::Subfolder { top, git_folder, index } => match TrackedFiles::list(settings, &top, &index) {
                Ok(tracked) => {
                    self.share_checkout(workspace, &top, &git_folder, tracked);
                    WorkspaceAccess::Symlink
                }
                Err(error) => {
                    self.notices.push(format!(
                        "git will not work in the VM: cannot list the repository at {}: {error}",
                        top.display()
                    ));
                    WorkspaceAccess::Mount
                }
            },
        }
    }

    /// Shares, read-only, the checkout around the workspace: its tracked files, its ignore files and its git directory.
    fn share_checkout(&mut self, workspace: &Path, top: &Path, git_folder: &Path, tracked: TrackedFiles) {
        let between = workspace.ancestors().skip(1).take_while(|folder| folder.starts_with(top));
        let ignore_files = between
            .flat_map(|folder| user_files::IGNORE_FILES.map(|name| folder.join(name)))
            .filter(|file| file.is_file());
        let shown = tracked.files.iter().cloned().chain(ignore_files).chain([top.join(".git")]).collect();
        let bare_folders = tracked.submodules.iter().cloned().chain([workspace.to_owned()]).collect();
        self.add_share(ShareSpec { shown, bare_folders, ..whole_folder(top, false) }, Some(top));
        if !git_folder.starts_with(top.join(".git")) {
            self.add_share(whole_folder(git_folder, false), Some(git_folder));
        }
        self.tracked = Some(tracked);
    }

    /// Returns the view of the host that becomes the lower layer of the guest's root.
    pub fn root(&self) -> ShareSpec {
        // The workspace and the writable shares are hidden here, so that the guest sees them only through their own
        // shares and rules.
        let shared = self
            .shares
            .iter()
            .enumerate()
            .filter(|(number, share)| (*number == WORKSPACE_SHARE || share.writable) && share.path.parent().is_some())
            .flat_map(|(_, share)| share.shown.clone());
        root::share(&self.tools, &self.system, &self.caches, self.hidden.iter().cloned().chain(shared).collect())
    }

    /// Returns the guard's rules for these shares. It blocks.
    pub fn guard_rules(&self, settings: &Settings) -> Rules {
        let writable = self.shares.iter().filter(|share| share.writable && share.single_file().is_none());
        let writable: Vec<_> = writable.map(|share| &*share.path).collect();
        Rules { hold: self.holds, ..guard_rules::gather(settings, &self.git, &writable) }
    }

    /// Returns what the user's git would sign in the workspace.
    pub fn git_signing(&self) -> GitSigning {
        GitSigning::of(&self.git)
    }

    /// Returns pairs of a host folder and a guest path at which all or part of it is visible.
    pub fn path_mappings(&self) -> Vec<(PathBuf, PathBuf)> {
        let by_number = self
            .shares
            .iter()
            .enumerate()
            .map(|(number, share)| (share.path.clone(), format!("{}/{number}", setup::SHARES).into()));
        let mounted = self.mounts.iter().map(|mount| (self.shares[mount.share].path.clone(), mount.at.clone().into()));
        [("/".into(), "/".into())].into_iter().chain(by_number).chain(mounted).collect()
    }

    /// Whether the guest's `/workspace` is a symlink to the workspace's host path.
    pub fn is_workspace_a_symlink(&self) -> bool {
        self.links.iter().any(|(link, _)| link == WORKSPACE)
    }

    /// Returns the host paths that the guest sees in full, and at the same path.
    pub fn visible_in_place(&self) -> Vec<PathBuf> {
        let toolchains = self.tools.toolchains.iter().flat_map(|toolchain| &toolchain.paths);
        let in_place = self
            .mounts
            .iter()
            .filter_map(|mount| self.shares[mount.share].shown.iter().find(|shown| **shown == Path::new(&mount.at)));
        toolchains.chain(&self.tools.system).chain(in_place).cloned().collect()
    }

    /// Returns the agent's instructions. `is_kept` says whether the VM has a kept disk. It blocks.
    pub fn guest_setup(&self, settings: &Settings, entropy: [u8; 32], is_kept: bool) -> Setup {
        let is_at_host_path = self
            .mounts
            .iter()
            .any(|mount| mount.share == WORKSPACE_SHARE && Path::new(&mount.at) == settings.workspace());
        let files =
            user_files::collect(settings, &self.git).into_iter().filter(|(path, _)| !path.starts_with(WORKSPACE));
        Setup {
            entropy,
            now: SystemTime::now(),
            user: settings.user().for_guest(),
            as_root: settings.as_root(),
            allows_sudo: settings.allows_sudo(),
            system_accounts: self.system.accounts.clone(),
            system_files: self.system.files.clone(),
            host_workspace: if is_at_host_path { path_text(settings.workspace()) } else { WORKSPACE.to_owned() },
            workdir: settings.workdir(Caller::Session).to_owned(),
            mounts: self.mounts.clone(),
            links: self.links.clone(),
            files: files.map(|(path, content)| (path_text(&path), Bytes(content))).collect(),
            network: setup::Network { address: GUEST_ADDRESS, gateway: GATEWAY_ADDRESS, trust_stores: Vec::new() },
            has_image: settings.image().is_some(),
            is_kept,
            has_ssh_agent: false,
            trace_level: vmtool_trace::level().map(|level| level.to_string()),
            guest_folders: guest_dirs::for_guest(settings, &self.mounts),
        }
    }
}

/// Returns a share that shows all of `folder`.
fn whole_folder(folder: &Path, writable: bool) -> ShareSpec {
    ShareSpec { path: folder.to_owned(), writable, shown: vec![folder.to_owned()], ..ShareSpec::default() }
}
