//! The few exchanges that the agent has with the Docker daemon and its clients, in plain HTTP.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;

use memchr::memmem;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use vmtool_protocol::host_service::{self, Request};
use vmtool_trace::OrTrace;

use crate::host_services;

const CHUNK_SIZE: usize = 256 << 10;

/// Whether the daemon answers on `socket`. Once it listens, this waits until it has started.
pub async fn is_ready(socket: &str) -> bool {
    let ping = async {
        let mut daemon = tokio::net::UnixStream::connect(socket).await?;
        daemon.write_all(b"GET /_ping HTTP/1.0\r\n\r\n").await?;
        let mut response = String::new();
        daemon.read_to_string(&mut response).await.map(|_| response.ends_with("OK"))
    };
    ping.await.unwrap_or(false)
}

/// Answers a client's request with an error, which it prints as the daemon's.
pub async fn refuse(mut client: tokio::net::UnixStream, message: String) {
    let body = serde_json::json!({ "message": message }).to_string();
    let answer = async {
        let mut request = Vec::new();
        client.read_buf(&mut request).await?;
        // A client pings first, and shows no message if that fails.
        let status = if memmem::find(&request, b"/_ping ").is_some() { "200 OK" } else { "500 Internal Server Error" };
        let headers = format!("Content-Type: application/json\r\nContent-Length: {}\r\nConnection: close", body.len());
        let body = if request.starts_with(b"HEAD ") { "" } else { &body };
        client
            .write_all(format!("HTTP/1.1 {status}\r\nApi-Version: 1.44\r\n{headers}\r\n\r\n{body}").as_bytes())
            .await?;
        client.shutdown().await?;
        tokio::io::copy(&mut client, &mut tokio::io::sink()).await
    };
    answer.await.ok_or_trace("refuse a client of Docker's");
}

/// Gets the image `name` from the host and loads it, unless the daemon has that very image already. It blocks.
pub fn load_image(socket: &str, name: &str) -> io::Result<()> {
    let load = || {
        let request = Request::Image { name: name.to_owned() };
        let mut host = BufReader::with_capacity(CHUNK_SIZE, host_services::request(&request)?);
        let comment: String = host_service::read_line(&mut host)?;
        let is_loaded = || {
            let mut daemon = UnixStream::connect(socket)?;
            write!(daemon, "GET /images/{name}/history HTTP/1.0\r\n\r\n")?;
            io::read_to_string(daemon).map(|history| history.contains(&comment))
        };
        if is_loaded()? {
            return Ok(());
        }
        let response = upload(socket, &mut host)?;
        if is_loaded()? { Ok(()) } else { Err(io::Error::other(response)) }
    };
    load().map_err(|error| io::Error::other(format!("cannot load the image {name}: {error}")))
}

/// Sends `archive` to the daemon, and returns its response.
fn upload(socket: &str, archive: &mut impl BufRead) -> io::Result<String> {
    let mut daemon = UnixStream::connect(socket)?;
    let headers = "Host: docker\r\nContent-Type: application/x-tar\r\nTransfer-Encoding: chunked\r\nConnection: close";
    daemon.write_all(format!("POST /images/load?quiet=1 HTTP/1.1\r\n{headers}\r\n\r\n").as_bytes())?;
    let mut chunk = Vec::with_capacity(CHUNK_SIZE);
    loop {
        chunk.clear();
        let size = archive.take(CHUNK_SIZE as u64).read_to_end(&mut chunk)?;
        let sent =
            [format!("{size:x}\r\n").as_bytes(), &chunk, b"\r\n"].iter().try_for_each(|part| daemon.write_all(part));
        // If the daemon has stopped reading, its response says why.
        if size == 0 || sent.is_err() {
            return io::read_to_string(daemon);
        }
    }
}
