//! The requests that start in the guest.
//!
//! The bridge keeps a stream on offer at each of the [`SERVICE_PORTS`]. A process in the guest connects to one that is
//! free, and sends a [`Request`] after its length in two little-endian bytes. A reply starts with one line of JSON.

use std::io::{self, BufRead, Write};
use std::ops::Range;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::setup::CONTROL_PORT;

/// The host's vsock ports for these requests. Each takes one connection at a time.
pub const SERVICE_PORTS: Range<u32> = CONTROL_PORT + 1..CONTROL_PORT + 9;

/// What the guest asks for.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// From here on, the stream carries the ssh agent protocol.
    SshAgent,
    /// Asks for a kernel module and those that it needs, and gets a [`ModuleReply`].
    Module {
        /// The module's name, or an alias such as `rtnl-link-veth`.
        name: String,
        /// The release of the guest's kernel.
        release: String,
        /// The modules that are loaded already.
        loaded: Vec<String>,
    },
    /// Asks for an image that the user has named for the Docker daemon, and gets an [`ImageReply`].
    Image {
        /// The image's name, as the user wrote it.
        name: String,
    },
}

/// The file name and the size of each module, in load order. Their contents follow.
pub type ModuleReply = Result<Vec<(String, usize)>, String>;
/// The comment by which a loaded copy of the image is recognised. An archive for `docker load` follows.
pub type ImageReply = Result<String, String>;

/// Sends a request.
pub fn write_request(host: &mut impl Write, request: &Request) -> io::Result<()> {
    let json = serde_json::to_vec(request)?;
    let length = u16::try_from(json.len()).map_err(io::Error::other)?;
    host.write_all(&[&length.to_le_bytes()[..], &json].concat())
}

/// Reads a request, and nothing that follows it.
pub async fn read_request(guest: &mut (impl AsyncRead + Unpin)) -> io::Result<Request> {
    let mut json = vec![0; guest.read_u16_le().await?.into()];
    guest.read_exact(&mut json).await?;
    Ok(serde_json::from_slice(&json)?)
}

/// Sends the first line of a reply.
pub fn write_line(guest: &mut dyn Write, reply: &impl Serialize) -> io::Result<()> {
    writeln!(guest, "{}", serde_json::to_string(reply)?)
}

/// Reads the first line of a reply, and turns a refusal into an error.
pub fn read_line<T: DeserializeOwned>(host: &mut impl BufRead) -> io::Result<T> {
    let mut line = String::new();
    host.read_line(&mut line)?;
    serde_json::from_str::<Result<T, String>>(&line)?.map_err(io::Error::other)
}
