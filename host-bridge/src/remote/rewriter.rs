//! The local end of `vmtool serve --remote`. Responses pass unchanged. Requests are rewritten where they concern this
//! machine: a command's environment is filtered here, and an exposed file is sent from here.

use std::collections::HashMap;
use std::error::Error;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWrite, BufReader};
use vmtool_base::prompts::Notify;
use vmtool_base::task::blocking;
use vmtool_protocol::bytes::Bytes;
use vmtool_protocol::frame::{self, FrameError};
use vmtool_protocol::process::Run;
use vmtool_protocol::session::{AllowHost, DecisionScope, Exec, Expose, PROVIDE, Provide};
use vmtool_protocol::shape;
use vmtool_sandbox::network::remembered;
use vmtool_sandbox::session::exposed::{self, ExposedPaths};
use vmtool_sandbox::vm::FileStamp;
use vmtool_settings::RemoteSettings;
use vmtool_settings::env::FilteredEnv;

use super::Link;

/// Sent in place of a line that we cannot parse, and so cannot clear of secrets. The server answers it with a parse error.
const UNPARSABLE: &str = "?";
/// The most bytes of an exposed file in one message.
const PIECE_SIZE: u64 = 4 << 20;

/// Relays this process's standard input and output to the session at the other end of `link`, and returns its exit code.
pub async fn serve(link: Link, remote: Arc<RemoteSettings>, notify: Notify) -> Result<u8, Box<dyn Error>> {
    let (to_remote, rewritten) = tokio::io::duplex(256 << 10);
    let rewriter = Rewriter { remote, exposed: ExposedPaths::default(), sent: HashMap::new(), notify };
    tokio::spawn(rewriter.run(to_remote));
    Ok(link.relay(rewritten, vmtool_base::output::stdout()).await?)
}

/// Rewrites the client's requests on their way to the remote machine.
struct Rewriter {
    remote: Arc<RemoteSettings>,
    exposed: ExposedPaths,
    /// The files that the remote machine has, each with its stamp at the time.
    sent: HashMap<PathBuf, FileStamp>,
    notify: Notify,
}

impl Rewriter {
    /// Passes on each line of standard input, until that ends or the link does.
    async fn run(mut self, mut to_remote: impl AsyncWrite + Unpin) -> Result<(), FrameError> {
        let mut input = BufReader::with_capacity(1 << 16, tokio::io::stdin());
        // Set while the rest of an over-long line is being discarded.
        let mut is_skipping = false;
        loop {
            let line = match frame::read(&mut input).await {
                Err(FrameError::TooLong) => {
                    is_skipping = true;
                    continue;
                }
                line => line?,
            };
            let is_within_limits = !std::mem::take(&mut is_skipping) && shape::check(&line, shape::REQUEST).is_ok();
            if is_within_limits && line.trim_ascii().is_empty() {
                continue;
            }
            let parsed = if is_within_limits { serde_json::from_slice::<Value>(&line).ok() } else { None };
            let Some(mut message) = parsed else {
                frame::write(&mut to_remote, UNPARSABLE.to_owned()).await?;
                continue;
            };
            let requests = match &mut message {
                Value::Array(batch) => &mut batch[..],
                single => std::slice::from_mut(single),
            };
            for request in requests {
                self.rewrite(request);
                self.remember_host(request).await;
                self.send_mentioned(&request["params"], &mut to_remote).await;
            }
            frame::write(&mut to_remote, message.to_string()).await?;
        }
    }

    /// Filters the environment of a command, and keeps the paths of `expose` on this machine.
    fn rewrite(&self, request: &mut Value) {
        let env = self.remote.local().env();
        match request["method"].as_str() {
            Some("exec") => rewrite_params(request, |exec: Exec| Exec {
                env: exec.env.as_ref().map(|given| env.for_remote(given).inherited),
                ..exec
            }),
            Some("run" | "spawn") => rewrite_params(request, |run: Run| {
                let FilteredEnv { kept, dropped } = env.apply_to_added(&run.env);
                Run { env: kept, dropped: dropped.into_iter().map(|variable| variable.name).collect(), ..run }
            }),
            Some("expose") => rewrite_params(request, |Expose { paths }| {
                self.exposed.add(paths.into_iter().map(Into::into));
                Expose { paths: Vec::new() }
            }),
            _ => {}
        }
    }

    /// Stores a host that the user allows for the project on this machine too, if the remote one is a pod that will forget it.
    async fn remember_host(&self, request: &Value) {
        if request["method"] == "allowHost"
            && self.remote.request().is_for_pod()
            && let Ok(AllowHost { host, scope: DecisionScope::Project }) =
                serde_json::from_value(request["params"].clone())
            && let Ok(rule) = host.parse()
            && let Some(workspace) = self.remote.local_workspace().map(PathBuf::from)
        {
            let user = self.remote.local().user().clone();
            if let Err(error) = blocking(move || remembered::add(&user, &workspace, &rule)).await {
                (self.notify)(&error.to_string());
            }
        }
    }

    /// Sends the exposed files that a request mentions, unless the remote machine has their current version.
    async fn send_mentioned(&mut self, params: &Value, to_remote: &mut (impl AsyncWrite + Unpin)) {
        let words =
            [&params["command"], &params["path"]].into_iter().chain(params["argv"].as_array().into_iter().flatten());
        let text = words.filter_map(Value::as_str).collect::<Vec<_>>().join(" ");
        for path in self.exposed.mentioned(&self.remote.local().user().home, &text) {
            let remote = self.remote.clone();
            let listed = path.clone();
            let list = move || exposed::files_to_copy(remote.local(), remote.local_workspace(), &listed);
            let Some(files) = blocking(list).await else { continue };
            let send = async {
                for file in files? {
                    if self.sent.get(&file.path) != Some(&file.stamp) {
                        // If the sending fails, the remote machine holds only a part of it.
                        self.sent.remove(&file.path);
                        send_file(&file, to_remote).await?;
                        self.sent.insert(file.path, file.stamp);
                    }
                }
                io::Result::Ok(())
            };
            if let Err(error) = send.await {
                (self.notify)(&format!("{} could not be sent to the remote machine: {error}", path.display()));
            }
        }
    }
}

/// Replaces a request's parameters with the result of `change`.
///
/// What cannot be parsed may hold a secret, and is not sent. Invalid parameters become a value that the server refuses with
/// the same error, and an unknown one keeps only its name.
fn rewrite_params<P: Serialize + DeserializeOwned>(request: &mut Value, change: impl FnOnce(P) -> P) {
    let mut unknown = Vec::new();
    let parsed = serde_ignored::deserialize(request["params"].take(), |path| unknown.push(path.to_string()));
    request["params"] = parsed.map_or(json!([false]), |params| json!(change(params)));
    if let Some(params) = request["params"].as_object_mut() {
        params.extend(unknown.into_iter().map(|name| (name, Value::Null)));
    }
}

/// Sends a file in pieces. An empty file takes one piece.
async fn send_file(file: &exposed::ExposedFile, to_remote: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
    let mut content = tokio::fs::File::open(&file.path).await?.take(file.stamp.size);
    for piece in 0..file.stamp.size.div_ceil(PIECE_SIZE).max(1) {
        let mut data = Vec::new();
        (&mut content).take(PIECE_SIZE).read_to_end(&mut data).await?;
        let path = file.path.to_string_lossy().into_owned();
        let params = Provide { path, executable: file.is_executable, is_first: piece == 0, data: Bytes(data) };
        frame::write(to_remote, json!({"jsonrpc": "2.0", "method": PROVIDE, "params": params}).to_string()).await?;
    }
    Ok(())
}
