use std::time::Duration;

use jsonrpsee::RpcModule;
use tokio::io::AsyncWriteExt;

use super::*;
use crate::fuzzing::responses_to;

fn call(method: &str, params: &str) -> String {
    format!(r#"{{"jsonrpc":"2.0","method":"{method}","params":{params},"id":7}}"#)
}

fn list(item: &str, count: usize) -> String {
    format!("[{}]", vec![item; count].join(","))
}

#[tokio::test]
async fn a_request_past_a_limit_is_refused_and_the_next_is_served() {
    for (request, id, limit) in [
        (call("echo", &("[".repeat(64) + &"]".repeat(64))), json!(7), "64 levels"),
        ("[".repeat(1 << 20), Value::Null, "64 levels"),
        (call("echo", &list("0", 3_000_000)), json!(7), "3000000 values"),
        (call("echo", &list("{}", 500_000)), json!(7), "500000 arrays and objects"),
        (list("0", 1025), Value::Null, "1024 calls"),
        ("x".repeat(MAX_FRAME + 1), Value::Null, "64 MiB"),
    ] {
        let responses = responses_to(format!("{request}\n{}", call("echo", "[1]")).as_bytes()).await;
        let [refusal, served] = &responses[..] else { panic!("{} responses past {limit}", responses.len()) };
        let refusal: Value = serde_json::from_str(refusal).unwrap();
        assert!(refusal["error"]["message"].as_str().is_some_and(|message| message.ends_with(limit)), "{limit}");
        assert_eq!(refusal["id"], id);
        assert!(served.contains(r#""result":[1]"#));
    }
}

#[tokio::test]
async fn the_response_to_a_batch_fits_in_a_frame() {
    let responses = responses_to(list(&call("fill", &format!("[{}]", 33 << 20)), 2).as_bytes()).await;
    let batch: Value = serde_json::from_str(&responses[0]).unwrap();
    assert!(batch[0]["result"].is_string());
    assert_eq!(batch[1]["error"]["message"], "a message is longer than 64 MiB");
}

#[tokio::test]
async fn a_notification_with_unrepresentable_json_does_not_fail_its_batch() {
    for params in ["[1e999]", r#"["\ud800"]"#] {
        let batch = format!(r#"[{{"jsonrpc":"2.0","method":"echo","params":{params}}},{}]"#, call("echo", "[1]"));
        assert!(responses_to(batch.as_bytes()).await[0].contains(r#""result":[1]"#));
    }
}

#[tokio::test]
async fn a_peer_that_never_reads_cannot_pile_up_calls() {
    let (mut peer, ours) = tokio::io::duplex(1024);
    let (reader, writer) = tokio::io::split(ours);
    tokio::spawn(serve(RpcModule::new(()), reader, Outbox::start(writer).0));
    let flood = format!("{}\n", call("echo", "[]")).repeat(10_000);
    assert!(tokio::time::timeout(Duration::from_millis(500), peer.write_all(flood.as_bytes())).await.is_err());
}
