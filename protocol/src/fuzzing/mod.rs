//! A hostile peer for the server and the client, which the property test and the fuzzer share.
#![allow(clippy::unwrap_used, reason = "a harness fails by panicking")]

mod frames;

use std::time::Duration;

use jsonrpsee::core::ClientError;
use jsonrpsee::core::client::ClientT;
use jsonrpsee::{RpcModule, rpc_params};
use serde_json::Value;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

use crate::server::{self, Outbox};
use crate::shape::{self, Limits};
use crate::{client, frame};

/// An exchange that takes this long has hung.
const HANG_TIMEOUT: Duration = Duration::from_secs(15);

/// Sends the frames that `input` stands for to a server and to a client, and panics if either misbehaves.
pub fn rpc_frames(input: &[u8]) {
    let frames = frames::from_bytes(input);
    for line in lines(&frames) {
        check_shape(line);
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async {
        check_server(&frames).await;
        check_client(&frames).await;
    });
}

fn lines(frames: &[u8]) -> impl Iterator<Item = &[u8]> {
    frames.split(|byte| *byte == b'\n').filter(|line| !line.trim_ascii().is_empty())
}

/// Checks that [`shape::check`] counts at least as much as the parser builds from `line`.
fn check_shape(line: &[u8]) {
    let Ok(value) = serde_json::from_slice(line) else { return };
    let built = measure(&value);
    let too_tight = [
        built.depth.checked_sub(1).map(|depth| Limits { depth, ..shape::REQUEST }),
        built.values.checked_sub(1).map(|values| Limits { values, ..shape::REQUEST }),
        built.containers.checked_sub(1).map(|containers| Limits { containers, ..shape::REQUEST }),
    ];
    for limits in too_tight.into_iter().flatten() {
        assert!(shape::check(line, limits).is_err(), "{value} passed {limits:?}");
    }
    let exact = shape::check(value.to_string().as_bytes(), built);
    assert!(matches!(exact, Ok(()) | Err(shape::ShapeError::ReservedKey)), "{value} failed {built:?}");
}

/// Returns the tightest limits that `value` fits.
fn measure(value: &Value) -> Limits {
    let (keys, children): (_, Vec<_>) = match value {
        Value::Array(items) => (0, items.iter().collect()),
        Value::Object(fields) => (fields.len(), fields.values().collect()),
        _ => return Limits { depth: 0, values: 1, containers: 0 },
    };
    children.into_iter().map(measure).fold(Limits { depth: 1, values: 1 + keys, containers: 1 }, |sum, child| Limits {
        depth: sum.depth.max(child.depth + 1),
        values: sum.values + child.values,
        containers: sum.containers + child.containers,
    })
}

/// Checks that the server answers `frames` with well-formed responses, and still serves a call afterwards.
async fn check_server(frames: &[u8]) {
    let last_call = br#"{"jsonrpc":"2.0","id":"last","method":"echo","params":["alive"]}"#;
    let responses = responses_to(&[frames, last_call].concat()).await;
    let may_be_notification = |line: &&[u8]| line.contains(&b'[') || line.contains(&b'{');
    let must_be_answered = lines(frames).filter(|line| !may_be_notification(line)).count();
    assert!((must_be_answered + 1..=lines(frames).count() + 1).contains(&responses.len()));
    assert!(responses.iter().any(|response| response.contains(r#""result":["alive"]"#)), "the server gave up");
    for response in responses {
        let response: Value = serde_json::from_str(&response).unwrap();
        for one in response.as_array().map_or(std::slice::from_ref(&response), Vec::as_slice) {
            let has = |key| one.get(key).is_some();
            assert!(one["jsonrpc"] == "2.0" && has("id") && has("result") != has("error"), "{one}");
        }
    }
}

/// Checks that each call of a client that receives `frames` ends with a bounded result or a short error.
async fn check_client(frames: &[u8]) {
    for result in results_from(frames).await {
        match result {
            Ok(value) => assert!(measure(&value).depth < shape::RESPONSE.depth),
            Err(ClientError::Call(_) | ClientError::ParseError(_)) => {}
            Err(ClientError::RestartNeeded(cause)) => assert!(cause.to_string().len() < 200, "{cause}"),
            Err(other) => panic!("the client broke down: {other}"),
        }
    }
}

/// Returns a test server's responses to `frames`. Its method `echo` returns the parameters, and `fill` returns a text
/// of the given length.
pub(crate) async fn responses_to(frames: &[u8]) -> Vec<String> {
    let mut module = RpcModule::new(());
    module.register_method("echo", |params, (), _| params.parse::<Value>()).unwrap();
    module.register_method("fill", |params, (), _| params.one().map(|length| "x".repeat(length))).unwrap();
    let (writer, mut reader) = tokio::io::duplex(1 << 16);
    let serving = async { server::serve(module, frames, Outbox::start(writer).0).await.join_all().await };
    let mut text = String::new();
    let exchange = async { tokio::join!(serving, reader.read_to_string(&mut text)).1.unwrap() };
    tokio::time::timeout(HANG_TIMEOUT, exchange).await.expect("the server hung");
    text.lines().map(str::to_owned).collect()
}

/// Returns the results of a client's calls 0 and 1 when its peer sends `frames` and then closes the connection.
pub(crate) async fn results_from(frames: &[u8]) -> [Result<Value, ClientError>; 2] {
    let (ours, theirs) = UnixStream::pair().unwrap();
    let client = client::connect(ours);
    let peer = async move {
        let mut socket = BufReader::new(theirs);
        frame::read(&mut socket).await.unwrap();
        frame::read(&mut socket).await.unwrap();
        // The client may hang up first.
        socket.write_all(frames).await.ok();
    };
    let call = || client.request("echo", rpc_params![]);
    let exchange = async { tokio::join!(call(), call(), peer) };
    let (first, second, ()) = tokio::time::timeout(HANG_TIMEOUT, exchange).await.expect("a call never ended");
    [first, second]
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn no_frames_make_the_server_or_the_client_misbehave(input in prop::collection::vec(any::<u8>(), 0..200)) {
            super::rpc_frames(&input);
        }
    }
}
