//! Asks the user's credential helper for the login of a git server.

use std::io::{self, Write};
use std::time::Duration;

use url::Url;
use vmtool_base::helper;
use vmtool_settings::Settings;
use vmtool_settings::env::Login;
use vmtool_settings::tool_settings::{Placeholders, ToolSettings};
use vmtool_trace::OrTrace;

use crate::plan::git_settings::GitSettings;

/// How long a helper may take, which is enough to unlock a key ring.
const TIMEOUT: Duration = Duration::from_secs(30);
/// The user name for a token that comes without one. Most servers accept any.
const DEFAULT_USER: &str = "x";

/// Returns the login that the user's helpers or their `.netrc` hold for `server`. Nobody is prompted. It blocks.
pub fn find(settings: &Settings, git: &GitSettings, server: &Url) -> Option<Login> {
    ask_helpers(settings, git, server).or_else(|| {
        let credentials = ToolSettings::read(settings, &Placeholders::default()).credentials;
        let in_netrc = credentials.into_iter().find(|one| one.ecosystem.is_none() && one.is_for_host_of(server));
        Some(in_netrc?.login)
    })
}

/// Returns the login for a token that has not come from a helper.
pub fn with_token(settings: &Settings, git: &GitSettings, server: &Url, token: &str) -> Login {
    let origin = server.origin().ascii_serialization();
    let keys = [
        format!("credential.{origin}.username"),
        format!("credential.{origin}/.username"),
        "credential.username".into(),
    ];
    let configured = keys.iter().find_map(|key| git.get(key)).filter(|user| !settings.env().may_hold_secret(user));
    Login { user: configured.unwrap_or(DEFAULT_USER).to_owned(), password: token.to_owned() }
}

fn ask_helpers(settings: &Settings, git: &GitSettings, server: &Url) -> Option<Login> {
    // It runs outside the workspace, so that the repository cannot name a helper. The user's settings are passed in
    // variables, because their conditional includes apply only inside it.
    let mut command = settings.host_command(&settings.find_program("git")?);
    command.args(["-c", "credential.interactive=false", "credential", "fill"]);
    command.env_remove("GIT_DIR").env("GIT_CONFIG_GLOBAL", "/dev/null").env("GIT_CONFIG_NOSYSTEM", "1");
    command.envs([("GIT_TERMINAL_PROMPT", "0"), ("GIT_ASKPASS", ""), ("GCM_INTERACTIVE", "never")]);
    let mut count = settings.user().env.get("GIT_CONFIG_COUNT").and_then(|count| count.parse().ok()).unwrap_or(0_usize);
    for (key, value) in git.entries.iter().filter(|(key, _)| !key.starts_with("include")) {
        command.env(format!("GIT_CONFIG_KEY_{count}"), key);
        command.env(format!("GIT_CONFIG_VALUE_{count}"), value.as_deref().unwrap_or("true"));
        count = count.checked_add(1)?;
    }
    command.env("GIT_CONFIG_COUNT", count.to_string());

    let request = format!("url={server}\n\n");
    // Nothing reads the pipe yet, so the request must fit into it.
    if request.len() > libc::PIPE_BUF {
        return None;
    }
    let request = io::pipe().and_then(|(reader, mut writer)| writer.write_all(request.as_bytes()).map(|()| reader));
    command.stdin(request.ok_or_trace("write the request for a credential helper")?);
    let reply = helper::output_with_timeout(&mut command, TIMEOUT).ok_or_trace("ask git for a credential")?;
    let reply = String::from_utf8_lossy(&reply);
    let field = |name| reply.lines().find_map(|line| line.strip_prefix(name)).map(str::to_owned);
    Some(Login { user: field("username=")?, password: field("password=")? })
}
