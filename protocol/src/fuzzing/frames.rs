//! Turns any bytes into lines that are mostly JSON-RPC, since random text would stop at the parser.

use std::slice::Iter;

const SCALARS: &[&str] = &[
    "0",
    "1",
    "2",
    "-1",
    "0.5",
    "1e999",
    "18446744073709551615",
    "null",
    "true",
    r#""0""#,
    r#""2.0""#,
    r#""echo""#,
    r#""[[0],{}]""#,
    r#""\\\"\n""#,
    r#""\ud800""#,
];
const KEYS: &[&str] = &[
    "jsonrpc",
    "id",
    "method",
    "params",
    "result",
    "error",
    "code",
    "message",
    "subscription",
    "$serde_json::private::RawValue",
    r"\u0024serde_json::private::RawValue",
];
/// Outlines of messages, in which `@` stands for any value.
const TEMPLATES: &[&str] = &[
    r#"{"jsonrpc":"2.0","id":1,"method":"echo","params":[@]}"#,
    r#"{"jsonrpc":"2.0","id":@,"method":@,"params":@}"#,
    r#"{"jsonrpc":"2.0","method":"echo","params":@}"#,
    r#"{"jsonrpc":"2.0","id":0,"result":@}"#,
    r#"{"jsonrpc":"2.0","id":@,"result":@}"#,
    r#"{"jsonrpc":"2.0","id":1,"error":{"code":1,"message":"","data":@}}"#,
    "[]",
    "[@]",
    "[@, @,@]",
];

/// Returns the lines that the fuzzer's `input` encodes.
pub fn from_bytes(input: &[u8]) -> Vec<u8> {
    let mut input = input.iter();
    let mut text = Vec::new();
    while input.len() > 0 {
        push_value(&mut input, &mut text, 8);
        text.push(b'\n');
    }
    text
}

fn next_number(input: &mut Iter<'_, u8>) -> usize {
    input.next().copied().unwrap_or(0).into()
}

fn pick(input: &mut Iter<'_, u8>, choices: &[&'static str]) -> &'static str {
    choices[next_number(input) % choices.len()]
}

/// Appends one value, mostly valid JSON, that is made of at most `levels` nested templates.
fn push_value(input: &mut Iter<'_, u8>, text: &mut Vec<u8>, levels: usize) {
    let choice = if levels == 0 { 0 } else { next_number(input) % 16 };
    let template = match choice {
        0..6 => pick(input, SCALARS).to_owned(),
        6..12 => pick(input, TEMPLATES).to_owned(),
        12 | 13 => format!(r#"{{"{}":@,"{}":@}}"#, pick(input, KEYS), pick(input, KEYS)),
        14 => {
            let depth = next_number(input) % 80;
            format!("{}@{}", "[".repeat(depth), "]".repeat(depth))
        }
        _ => {
            let length = next_number(input) % 64;
            text.extend(input.take(length));
            return;
        }
    };
    for byte in template.bytes() {
        if byte == b'@' { push_value(input, text, levels - 1) } else { text.push(byte) }
    }
}
