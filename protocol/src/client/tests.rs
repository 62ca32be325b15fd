use jsonrpsee::core::ClientError;

use crate::fuzzing::results_from;

fn response(id: u64, result: &str) -> String {
    format!(r#"{{"jsonrpc":"2.0","id":{id},"result":{result}}}"#)
}

/// Sends `hostile` and then valid responses, and checks that both calls fail with `cause` all the same.
async fn assert_ends_the_connection(hostile: &str, cause: &str) {
    let frames = format!("{hostile}\n{}\n{}\n", response(0, "0"), response(1, "1"));
    for result in results_from(frames.as_bytes()).await {
        let Err(ClientError::RestartNeeded(error)) = result else { panic!("the client took {hostile:.80}") };
        let error = error.to_string();
        assert!(error.contains(cause) && error.len() < 200, "{error:.200}");
    }
}

#[tokio::test]
async fn responses_may_come_in_any_order() {
    let results = results_from(format!("{}\n{}\n", response(1, "11"), response(0, "10")).as_bytes()).await;
    assert_eq!(results.map(Result::unwrap), [10, 11]);
}

#[tokio::test]
async fn a_response_past_a_limit_ends_the_connection() {
    assert_ends_the_connection(&response(0, &("[".repeat(64) + &"]".repeat(64))), "64 levels").await;
    assert_ends_the_connection(&response(0, &format!("[{}0]", "0,".repeat(300_000))), "300000 values").await;
    assert_ends_the_connection(&response(0, r#"{"$serde_json::private::RawValue":"[0]"}"#), "has a key").await;
}

#[tokio::test]
async fn a_batch_with_the_highest_id_ends_the_connection() {
    assert_ends_the_connection(&format!("[{}]", response(u64::MAX, "0")), "not the response").await;
}

#[tokio::test]
async fn an_unrequested_message_ends_the_connection() {
    assert_ends_the_connection(&response(2, "0"), "not a pending").await;
    assert_ends_the_connection(r#"{"jsonrpc":"2.0","method":"notice","params":[]}"#, "not the response").await;
    let long = "x".repeat(1000);
    assert_ends_the_connection(&format!(r#"{{"id":"{long}","result":0}}"#), "not the response").await;
    assert_ends_the_connection(&format!(r#"{{"{long}":0}}"#), "not the response").await;
}
