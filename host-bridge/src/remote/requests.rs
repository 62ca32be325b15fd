//! `vmtool serve --remote`. Answers pass as they are. Requests are rewritten where they bear on this machine: a command's
//! environment is filtered here, and an exposed file is sent from here.

use std::collections::HashMap;
use std::error::Error;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWrite, BufReader};
use vmtool_base::prompts::Notify;
use vmtool_base::task::blocking;
use vmtool_protocol::bytes::Bytes;
use vmtool_protocol::frame::{self, FrameError};
use vmtool_protocol::session::{Exec, Expose, PROVIDE, Provide};
use vmtool_protocol::shape;
use vmtool_sandbox::session::exposed::{self, Exposed};
use vmtool_settings::RemoteSettings;

use super::{Link, Task};

/// Earns a parse error. It stands in for a line that we cannot read, and so cannot clear of secrets.
const UNREADABLE: &str = "?";
const PIECE: u64 = 4 << 20;

pub async fn serve(remote: RemoteSettings, notify: Notify) -> Result<u8, Box<dyn Error>> {
    let remote = Arc::new(remote);
    let link = Link::open(remote.clone(), Task::Serve).await?;
    let (far_side, rewritten) = tokio::io::duplex(256 << 10);
    let rewriter = Rewriter { remote, exposed: Exposed::default(), sent: HashMap::new(), notify };
    tokio::spawn(rewriter.pass_on(far_side));
    Ok(link.relay(rewritten, vmtool_base::output::stdout()).await?)
}

struct Rewriter {
    remote: Arc<RemoteSettings>,
    exposed: Exposed,
    /// With each file's size and time then.
    sent: HashMap<PathBuf, (u64, SystemTime)>,
    notify: Notify,
}

impl Rewriter {
    async fn pass_on(mut self, mut far_side: impl AsyncWrite + Unpin) -> Result<(), FrameError> {
        let (mut input, mut is_skipping) = (BufReader::with_capacity(1 << 16, tokio::io::stdin()), false);
        loop {
            let line = match frame::read(&mut input).await {
                Err(FrameError::TooLong) => {
                    is_skipping = true;
                    continue;
                }
                line => line?,
            };
            let is_readable = !std::mem::take(&mut is_skipping) && shape::check(&line, shape::REQUEST).is_ok();
            match is_readable.then(|| serde_json::from_slice::<Value>(&line).ok()).flatten() {
                None if is_readable && line.trim_ascii().is_empty() => {}
                None => frame::write(&mut far_side, UNREADABLE.to_owned()).await?,
                Some(mut message) => {
                    let requests = match &mut message {
                        Value::Array(batch) => &mut batch[..],
                        single => std::slice::from_mut(single),
                    };
                    for request in requests {
                        self.rewrite(request);
                        self.send_mentioned(&request["params"], &mut far_side).await;
                    }
                    frame::write(&mut far_side, message.to_string()).await?;
                }
            }
        }
    }

    /// Parameters that are not valid become none, which earns the same error.
    fn rewrite(&self, request: &mut Value) {
        if request["method"] == "exec" {
            let filter = |exec: Exec| Exec {
                env: exec.env.as_ref().map(|env| self.remote.local().env().for_far_side(env).1),
                ..exec
            };
            request["params"] = json!(serde_json::from_value(request["params"].take()).ok().map(filter));
        } else if request["method"] == "expose" {
            let keep = |Expose { paths }| {
                self.exposed.add(paths.into_iter().map(Into::into));
                Expose { paths: Vec::new() }
            };
            request["params"] = json!(serde_json::from_value(request["params"].take()).ok().map(keep));
        }
    }

    async fn send_mentioned(&mut self, params: &Value, far_side: &mut (impl AsyncWrite + Unpin)) {
        let text = params["command"].as_str().or(params["path"].as_str()).unwrap_or_default();
        for path in self.exposed.mentioned(&self.remote.local().user().home, text) {
            let (remote, listed) = (self.remote.clone(), path.clone());
            let list = move || {
                exposed::may_copy(remote.local(), remote.local_workspace(), &listed).then(|| exposed::files_at(&listed))
            };
            let Some(files) = blocking(list).await else { continue };
            let send = async {
                for file in files? {
                    if self.sent.get(&file.path) != Some(&file.stamp) {
                        // Until all of it has gone, the far side may hold a part of it.
                        self.sent.remove(&file.path);
                        send_file(&file, far_side).await?;
                        self.sent.insert(file.path, file.stamp);
                    }
                }
                io::Result::Ok(())
            };
            if let Err(error) = send.await {
                (self.notify)(&format!("{} could not be sent to the far side: {error}", path.display()));
            }
        }
    }
}

async fn send_file(file: &exposed::Original, far_side: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
    let mut content = tokio::fs::File::open(&file.path).await?.take(file.stamp.0);
    for piece in 0..file.stamp.0.div_ceil(PIECE).max(1) {
        let mut data = Vec::new();
        (&mut content).take(PIECE).read_to_end(&mut data).await?;
        let path = file.path.to_string_lossy().into_owned();
        let params = Provide { path, executable: file.is_executable, is_first: piece == 0, data: Bytes(data) };
        frame::write(far_side, json!({"jsonrpc": "2.0", "method": PROVIDE, "params": params}).to_string()).await?;
    }
    Ok(())
}
