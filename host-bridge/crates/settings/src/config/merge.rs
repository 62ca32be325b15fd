//! Merges a project's config, or the rules from the local end of `--remote`, with the user's config.

use super::{Config, EnvConfig, EnvMode, GuardConfig, PolicyConfig};

impl Config {
    /// Merges this config over `base`. A single value replaces the one in `base`, and lists are concatenated.
    ///
    /// There are three exceptions. A tool stays allowed only if both configs allow it. The allowlist mode applies if
    /// either config sets it. The workspace, the kept disk, the remote machine and `[projects]` come only from `base`.
    pub fn laid_over(self, base: Config) -> Config {
        let allow_tools = match (base.policy.allow_tools, self.policy.allow_tools) {
            (Some(lower), Some(upper)) => Some(lower.into_iter().filter(|tool| upper.contains(tool)).collect()),
            (lower, upper) => lower.or(upper),
        };
        Config {
            workspace: base.workspace,
            force_workspace: base.force_workspace,
            backend: self.backend.or(base.backend),
            cpus: self.cpus.or(base.cpus),
            memory: self.memory.or(base.memory),
            disk: self.disk.or(base.disk),
            timeout: self.timeout.or(base.timeout),
            root: self.root.or(base.root),
            read_only: self.read_only.or(base.read_only),
            strict_sync: self.strict_sync.or(base.strict_sync),
            workdir: self.workdir.or(base.workdir),
            caches: self.caches.or(base.caches),
            snapshot: self.snapshot.or(base.snapshot),
            sudo: self.sudo.or(base.sudo),
            mounts: [base.mounts, self.mounts].concat(),
            toolchains: [base.toolchains, self.toolchains].concat(),
            image: self.image.or(base.image),
            keep: base.keep,
            guest_dirs: [base.guest_dirs, self.guest_dirs].concat(),
            docker: self.docker.or(base.docker),
            docker_images: [base.docker_images, self.docker_images].concat(),
            remote: base.remote,
            remote_workspace: base.remote_workspace,
            namespace: base.namespace,
            kubernetes: base.kubernetes,
            projects: base.projects,
            env: EnvConfig {
                mode: if self.env.mode == EnvMode::Allowlist { self.env.mode } else { base.env.mode },
                allow: [base.env.allow, self.env.allow].concat(),
                deny: [base.env.deny, self.env.deny].concat(),
                set: base.env.set.into_iter().chain(self.env.set).collect(),
            },
            guard: GuardConfig {
                deny_write: [base.guard.deny_write, self.guard.deny_write].concat(),
                allow_write: [base.guard.allow_write, self.guard.allow_write].concat(),
                deny_read: [base.guard.deny_read, self.guard.deny_read].concat(),
                allow_read: [base.guard.allow_read, self.guard.allow_read].concat(),
                mask: [base.guard.mask, self.guard.mask].concat(),
                allow_git_config: [base.guard.allow_git_config, self.guard.allow_git_config].concat(),
                hold: self.guard.hold.or(base.guard.hold),
            },
            policy: PolicyConfig {
                allow_tools,
                deny_commands: [base.policy.deny_commands, self.policy.deny_commands].concat(),
                deny_paths: [base.policy.deny_paths, self.policy.deny_paths].concat(),
            },
            network: base.network.merged_with(self.network),
            ssh: base.ssh.merged_with(self.ssh),
            undo: base.undo.merged_with(self.undo),
        }
    }
}
