//! Tells from the guest's first bytes what a connection speaks. It errs towards what we can check.

use rustls::server::Acceptor;

use crate::rules::Host;

/// Beyond this a greeting is no longer waited for. A ClientHello may take it all.
const MAX_GREETING: usize = 80 << 10;
const MAX_METHOD: usize = 32;
const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2";

#[derive(Debug, PartialEq, Eq)]
pub enum Speech {
    /// More bytes will tell. Those so far name no host.
    Undecided,
    /// The start of a ClientHello.
    PartOfTls,
    Tls(Hello),
    /// It starts as TLS does, but its server name cannot be read.
    BrokenTls,
    Http1,
    Http2,
    Other,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Hello {
    pub server_name: Option<Host>,
    pub protocols: Vec<Vec<u8>>,
}

pub fn sniff(bytes: &[u8]) -> Speech {
    match bytes {
        [0x16, 3, ..] => sniff_tls(bytes),
        [0x16] => Speech::PartOfTls,
        _ if bytes.starts_with(HTTP2_PREFACE) => Speech::Http2,
        _ => sniff_http(bytes),
    }
}

fn sniff_tls(bytes: &[u8]) -> Speech {
    let (mut acceptor, mut rest) = (Acceptor::default(), bytes);
    while !rest.is_empty() && acceptor.read_tls(&mut rest).is_ok() {
        match acceptor.accept() {
            Ok(None) => {}
            Ok(Some(accepted)) => {
                let hello = accepted.client_hello();
                let Ok(server_name) = hello.server_name().map(str::parse).transpose() else { return Speech::BrokenTls };
                let protocols = hello.alpn().into_iter().flatten().map(<[u8]>::to_vec).collect();
                return Speech::Tls(Hello { server_name, protocols });
            }
            Err(_) => return Speech::BrokenTls,
        }
    }
    if rest.is_empty() && bytes.len() < MAX_GREETING { Speech::PartOfTls } else { Speech::BrokenTls }
}

/// As loosely as the most lenient server reads a request line.
fn sniff_http(bytes: &[u8]) -> Speech {
    let is_blank = |byte: &u8| byte.is_ascii_whitespace() || *byte == 0x0b;
    let text = &bytes[bytes.iter().take_while(|byte| is_blank(byte)).count()..];
    let is_token = |byte: &&u8| byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(byte);
    let method = text.iter().take_while(is_token).count();
    if method > MAX_METHOD || text.get(method).is_some_and(|next| !is_blank(next)) {
        return Speech::Other;
    }
    match memchr::memchr(b'\n', text) {
        Some(end) if text[..end].windows(5).any(|word| word.eq_ignore_ascii_case(b"HTTP/")) => Speech::Http1,
        Some(_) => Speech::Other,
        None if bytes.len() >= MAX_GREETING => Speech::Http1,
        None => Speech::Undecided,
    }
}

/// Whether a server's first bytes are an HTTP/2 SETTINGS frame, which it may send before it is spoken to.
pub fn is_http2_greeting(bytes: &[u8]) -> bool {
    matches!(bytes, [0, _, _, 4, 0, 0, 0, 0, 0, ..])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fuzzing::client_hello;

    #[test]
    fn a_server_name_is_found_however_the_hello_is_cut() {
        let whole = client_hello("Api.Test");
        let in_tiny_records: Vec<u8> = whole[5..].iter().flat_map(|byte| [0x16, 3, 1, 0, 1, *byte]).collect();
        for hello in [whole, in_tiny_records] {
            assert!((1..hello.len()).all(|length| sniff(&hello[..length]) == Speech::PartOfTls));
            assert_eq!(sniff(&hello), Speech::Tls(Hello { server_name: "api.test".parse().ok(), protocols: vec![] }));
        }
        assert_eq!(sniff(b"\x16\x03\x01\x00\x04\x02\0\0\0"), Speech::BrokenTls);
    }

    #[test]
    fn loose_http_is_still_http_and_other_protocols_are_not() {
        for (bytes, expected) in [
            (&b"GET / HTTP/1.1\r\n"[..], Speech::Http1),
            (b"\r\n\r\n get\t/  http/1.0\n", Speech::Http1),
            (b"PRI * HTTP/2.0\r\n", Speech::Http2),
            (b"GET /long", Speech::Undecided),
            (b"", Speech::Undecided),
            (b"SSH-2.0-OpenSSH_9 Debian\r\n", Speech::Other),
            (b"*1\r\n$4\r\nPING\r\n", Speech::Other),
            (b"\0\0\0\x08\x04\xd2\x16\x2f", Speech::Other),
        ] {
            assert_eq!(sniff(bytes), expected, "{}", bytes.escape_ascii());
        }
        assert_eq!(sniff(&vec![b'\n'; MAX_GREETING]), Speech::Http1);
    }
}
