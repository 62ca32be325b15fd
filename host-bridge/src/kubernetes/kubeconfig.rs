//! Reads the user's kubeconfig. It can name a program to run, so neither may be one that a guest controls.

use std::collections::HashMap;
use std::io::{self, IsTerminal};
use std::path::PathBuf;

use kube::config::{ExecConfig, ExecInteractiveMode, KubeConfigOptions, Kubeconfig};
use vmtool_settings::BaseSettings;

use super::Error;

/// Returns the client's config, and the name of its context. Without a kubeconfig, a client that runs in a pod uses that
/// pod's service account.
pub async fn load(settings: &BaseSettings, context: Option<&str>) -> Result<(kube::Config, Option<String>), Error> {
    let files = files(settings);
    if let Some(file) = files.iter().find(|file| !settings.is_out_of_guests_reach(file)) {
        let file = file.display();
        return Err(format!("the kubeconfig {file} is within the VM's reach; move it out of the workspace").into());
    }
    if files.is_empty() {
        let missing = "there is no kubeconfig; set KUBECONFIG, or write ~/.kube/config";
        return Ok((kube::Config::incluster().ok().filter(|_| context.is_none()).ok_or(missing)?, None));
    }
    let mut merged = Kubeconfig::default();
    for file in &files {
        // The parser's message quotes the file, which holds credentials.
        let unusable =
            |_| format!("cannot read the kubeconfig {}; check it with 'kubectl config view'", file.display());
        merged = Kubeconfig::read_from(file).and_then(|next| merged.merge(next)).map_err(unusable)?;
    }
    let context = context.map(str::to_owned).or(merged.current_context.clone());
    let options = KubeConfigOptions { context: context.clone(), ..Default::default() };
    let mut config = kube::Config::from_custom_kubeconfig(merged, &options).await.map_err(|error| {
        format!(
            "cannot use the kubeconfig: {error}; check 'kubectl config get-contexts', and `context` in [kubernetes]"
        )
    })?;
    if let Some(plugin) = &mut config.auth_info.exec {
        make_safe(plugin, settings)?;
    }
    Ok((config, context))
}

/// Returns the kubeconfig files that exist, in the order of their precedence.
fn files(settings: &BaseSettings) -> Vec<PathBuf> {
    let named = match settings.user().env.get("KUBECONFIG").filter(|list| !list.is_empty()) {
        Some(list) => std::env::split_paths(list).filter_map(|file| std::path::absolute(file).ok()).collect(),
        None => vec![settings.user().home.join(".kube/config")],
    };
    named.into_iter().filter(|file| file.exists()).collect()
}

/// Has a credential plugin run as [`BaseSettings::host_command`] would run it.
fn make_safe(plugin: &mut ExecConfig, settings: &BaseSettings) -> Result<(), String> {
    let name = plugin.command.take().unwrap_or_default();
    let program = settings.find_named_program(&name).ok_or_else(|| {
        format!(
            "the kubeconfig logs in with {name}, which is not on PATH or lies in the workspace; install it elsewhere"
        )
    })?;
    let safe_command = settings.host_command(&program);
    let variables = safe_command.get_envs().map(|(name, value)| {
        let field = |field: &str, text: &std::ffi::OsStr| (field.to_owned(), text.to_string_lossy().into_owned());
        HashMap::from([field("name", name), field("value", value.unwrap_or_default())])
    });
    plugin.env = Some(variables.chain(plugin.env.take().unwrap_or_default()).collect());
    // The client library cannot set the current folder.
    let words = ["-c", "cd / && exec \"$0\" \"$@\"", &program.to_string_lossy()].map(str::to_owned);
    plugin.command = Some("/bin/sh".to_owned());
    plugin.args = Some(words.into_iter().chain(plugin.args.take().unwrap_or_default()).collect());
    // Any other input belongs to the session.
    if !io::stdin().is_terminal() {
        plugin.interactive_mode = Some(ExecInteractiveMode::Never);
    }
    Ok(())
}
