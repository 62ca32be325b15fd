//! Decides what of the host a guest sees, and where.

mod git_config;
mod git_layout;
mod git_settings;
mod guard_rules;
pub mod guest_dirs;
pub mod host_view;
mod tracked;
mod user_files;

use std::path::{Path, PathBuf};

use vmtool_base::user::canonical_so_far;
use vmtool_egress::control::{GATEWAY, GUEST};
use vmtool_protocol::bytes::Bytes;
use vmtool_protocol::setup::{self, Setup, WORKSPACE};
use vmtool_settings::Settings;
use vmtool_settings::host_tools::HostTools;
use vmtool_share_fs::Rules;
use vmtool_store::kernel::Kernel;
use vmtool_vmm::control::ShareSpec;

pub use tracked::Tracked;

use git_layout::Layout;
use git_settings::GitSettings;

pub struct Plan {
    pub tools: HostTools,
    /// The workspace comes first.
    pub shares: Vec<ShareSpec>,
    pub mounts: Vec<setup::Mount>,
    links: Vec<(String, String)>,
    git: GitSettings,
    pub hidden: Vec<PathBuf>,
    /// If the workspace is a subfolder of a checkout, the rest of that.
    pub tracked: Option<Tracked>,
    /// What the user should know before they wonder.
    pub notices: Vec<String>,
}

fn text(path: &Path) -> String {
    path.to_string_lossy().into_owned()
}

impl Plan {
    pub fn new(settings: &Settings) -> Self {
        let workspace = settings.workspace();
        let mut plan = Self {
            tools: host_view::tools(settings),
            shares: Vec::new(),
            mounts: Vec::new(),
            links: Vec::new(),
            hidden: host_view::hidden_paths(settings),
            tracked: None,
            git: GitSettings::read(settings),
            notices: settings.notices().to_vec(),
        };
        // Mounted over `/`, it would bury the guest's own root.
        let at_host_path = workspace.parent().map(|_| workspace);
        plan.share(whole(workspace, !settings.read_only()), at_host_path);
        if plan.share_repository(settings) {
            // Git works from the real path of its folder, and would look for the repository above /workspace.
            plan.links.push((WORKSPACE.to_owned(), text(workspace)));
        } else if workspace != Path::new(WORKSPACE) {
            plan.place_workspace(settings);
        }
        for mount in settings.mounts() {
            let at = mount.guest.as_deref().unwrap_or(&mount.host);
            let folder = mount.host.parent().filter(|_| mount.host.is_file()).unwrap_or(&mount.host);
            plan.share(ShareSpec { shown: vec![mount.host.clone()], ..whole(folder, mount.writable) }, Some(at));
        }
        plan.mounts.sort_by(|a, b| Path::new(&a.at).cmp(Path::new(&b.at)));
        plan.notices.extend(host_view::toolchain_notices(settings, &plan.tools));
        plan
    }

    fn place_workspace(&mut self, settings: &Settings) {
        // A host path below /workspace cannot be mounted there too: that would make folders in the project.
        if settings.workspace().starts_with(WORKSPACE) {
            self.mounts.retain(|mount| mount.share != 0);
        }
        self.mounts.push(setup::Mount {
            share: 0,
            file: None,
            at: WORKSPACE.to_owned(),
            writable: !settings.read_only(),
        });
    }

    fn share(&mut self, mut share: ShareSpec, at: Option<&Path>) {
        share.hidden = self
            .hidden
            .iter()
            .filter_map(|hidden| {
                [hidden, &share.path].into_iter().find(|path| path.starts_with(hidden) && path.starts_with(&share.path))
            })
            .cloned()
            .collect();
        let file = share.single_file().and_then(Path::file_name).map(|name| text(name.as_ref()));
        self.mounts.extend(at.map(|at| setup::Mount {
            share: self.shares.len(),
            file,
            at: text(at),
            writable: share.writable,
        }));
        self.shares.push(share);
    }

    /// Shares what git needs from outside the workspace, and says whether git has to work at the host's path.
    fn share_repository(&mut self, settings: &Settings) -> bool {
        let workspace = settings.workspace();
        let is_mounted = |folder: &Path| {
            settings
                .mounts()
                .iter()
                .any(|mount| folder.starts_with(&mount.host) && mount.guest.as_ref() == Some(&mount.host))
        };
        let layout = git_layout::detect(workspace, &canonical_so_far(&settings.user().home));
        if layout != Layout::SelfContained && workspace.starts_with(WORKSPACE) {
            self.notices.push(format!("git will not work in the VM: the repository lies outside {}, under the path that the VM uses for the workspace; start in the repository's top folder", workspace.display()));
            return false;
        }
        match layout {
            Layout::SelfContained => false,
            Layout::Linked { git_folder, is_relative } => {
                if !is_mounted(&git_folder) {
                    self.share(whole(&git_folder, !settings.read_only()), Some(&git_folder));
                }
                is_relative
            }
            Layout::Unconfirmed { target, is_relative } if is_mounted(&target) => is_relative,
            Layout::Unconfirmed { target, .. } => {
                let target = vmtool_base::text::one_line(&text(&target));
                self.notices.push(format!("git will not work in the VM: .git points at {target}, which does not point back. If that is this project's repository, share it with --mount {target}:rw"));
                false
            }
            Layout::Subfolder { top, .. } if is_mounted(&top) => true,
            Layout::Subfolder { top, git_folder, index } => match Tracked::list(settings, &top, &index) {
                Ok(tracked) => {
                    self.share_checkout(workspace, &top, &git_folder, tracked);
                    true
                }
                Err(error) => {
                    self.notices.push(format!(
                        "git will not work in the VM: cannot list the repository at {}: {error}",
                        top.display()
                    ));
                    false
                }
            },
        }
    }

    fn share_checkout(&mut self, workspace: &Path, top: &Path, git_folder: &Path, tracked: Tracked) {
        let between = workspace.ancestors().skip(1).take_while(|folder| folder.starts_with(top));
        let ignore_files = between
            .flat_map(|folder| user_files::IGNORE_FILES.map(|name| folder.join(name)))
            .filter(|file| file.is_file());
        let shown = tracked.files.iter().cloned().chain(ignore_files).chain([top.join(".git")]).collect();
        let bare_folders = tracked.submodules.iter().cloned().chain([workspace.to_owned()]).collect();
        self.share(ShareSpec { shown, bare_folders, ..whole(top, false) }, Some(top));
        if !git_folder.starts_with(top.join(".git")) {
            self.share(whole(git_folder, false), Some(git_folder));
        }
        self.tracked = Some(tracked);
    }

    /// The view of the host that becomes the lower layer of the guest's root.
    pub fn root(&self) -> ShareSpec {
        // What has a share of its own must be seen only through that share and its rules.
        let shared = self
            .shares
            .iter()
            .enumerate()
            .filter(|(number, share)| (*number == 0 || share.writable) && share.path.parent().is_some())
            .flat_map(|(_, share)| share.shown.clone());
        ShareSpec {
            path: "/".into(),
            shown: self.tools.toolchains.iter().flat_map(|toolchain| toolchain.paths.clone()).collect(),
            shown_if_world_readable: self.tools.system.clone(),
            hidden: self.hidden.iter().cloned().chain(shared).collect(),
            ..ShareSpec::default()
        }
    }

    pub fn guard_rules(&self, settings: &Settings) -> Rules {
        let writable = self.shares.iter().filter(|share| share.writable && share.single_file().is_none());
        guard_rules::gather(settings, &self.git, &writable.map(|share| &*share.path).collect::<Vec<_>>())
    }

    /// The host's folders, each with a place where the guest has it or a part of it.
    pub fn places(&self) -> Vec<(PathBuf, PathBuf)> {
        let by_number = self
            .shares
            .iter()
            .enumerate()
            .map(|(number, share)| (share.path.clone(), format!("{}/{number}", setup::SHARES).into()));
        let mounted = self.mounts.iter().map(|mount| (self.shares[mount.share].path.clone(), mount.at.clone().into()));
        [("/".into(), "/".into())].into_iter().chain(by_number).chain(mounted).collect()
    }

    /// The host paths that the guest has at the same place, whole.
    pub fn visible_in_place(&self) -> Vec<PathBuf> {
        let root = self.root();
        let in_place = self
            .mounts
            .iter()
            .filter_map(|mount| self.shares[mount.share].shown.iter().find(|shown| **shown == Path::new(&mount.at)));
        root.shown.into_iter().chain(root.shown_if_world_readable).chain(in_place.cloned()).collect()
    }

    pub fn guest_setup(&self, settings: &Settings, kernel: &Kernel, is_kept: bool) -> Setup {
        let is_at_host_path =
            self.mounts.iter().any(|mount| mount.share == 0 && Path::new(&mount.at) == settings.workspace());
        let files =
            user_files::collect(settings, &self.git).into_iter().filter(|(path, _)| !path.starts_with(WORKSPACE));
        Setup {
            modules: kernel.modules(settings).unwrap_or_default(),
            balloon_modules: kernel.balloon_modules.clone(),
            user: settings.user().for_guest(),
            as_root: settings.as_root(),
            host_workspace: if is_at_host_path { text(settings.workspace()) } else { WORKSPACE.to_owned() },
            mounts: self.mounts.clone(),
            links: self.links.clone(),
            files: files.map(|(path, content)| (text(&path), Bytes(content))).collect(),
            network: setup::Network { address: GUEST, gateway: GATEWAY, trust_stores: Vec::new() },
            has_image: settings.image().is_some(),
            is_kept,
            trace_level: vmtool_trace::level().map(|level| level.to_string()),
            own_folders: guest_dirs::for_guest(settings, &self.mounts),
        }
    }
}

fn whole(folder: &Path, writable: bool) -> ShareSpec {
    ShareSpec { path: folder.to_owned(), writable, shown: vec![folder.to_owned()], ..ShareSpec::default() }
}
