//! Detects the protocol of a connection from the guest's first bytes. In doubt it picks one that the proxy can inspect.

use rustls::server::Acceptor;

use crate::rules::Host;

/// The most bytes to wait for before deciding. A large ClientHello may need them all.
const MAX_DETECTION_BYTES: usize = 80 << 10;
const MAX_METHOD_LENGTH: usize = 32;
/// The start of the HTTP/2 client connection preface.
const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2";
const HTTP2_FRAME_SETTINGS: u8 = 4;
/// The content type of a TLS handshake record.
const TLS_HANDSHAKE: u8 = 0x16;
/// The first byte of the version in every TLS record.
const TLS_MAJOR_VERSION: u8 = 3;
const VERTICAL_TAB: u8 = 0x0b;

/// What the guest's first bytes say about its protocol.
#[derive(Debug, PartialEq, Eq)]
pub enum DetectedProtocol {
    /// More bytes are needed. Those so far are at most a part of a request line, so they cannot hold a `Host` header.
    Undecided,
    /// The bytes are the start of a TLS ClientHello.
    PartialTls,
    Tls(ClientHello),
    /// The bytes start as TLS does, but the server name cannot be read from them.
    MalformedTls,
    Http1,
    /// HTTP/2 without TLS.
    Http2,
    /// Neither TLS nor HTTP.
    Other,
}

impl DetectedProtocol {
    /// Whether further bytes can still decide the protocol.
    pub fn needs_more_bytes(&self) -> bool {
        matches!(self, Self::Undecided | Self::PartialTls)
    }
}

/// The parts of a TLS ClientHello that the proxy uses.
#[derive(Debug, PartialEq, Eq)]
pub struct ClientHello {
    /// The name in the SNI extension.
    pub server_name: Option<Host>,
    /// The protocols that the client offers in the ALPN extension.
    pub alpn_protocols: Vec<Vec<u8>>,
}

/// Detects the protocol from `bytes`, which are all that the guest has sent so far.
pub fn detect_protocol(bytes: &[u8]) -> DetectedProtocol {
    match bytes {
        [TLS_HANDSHAKE, TLS_MAJOR_VERSION, ..] => detect_tls(bytes),
        [TLS_HANDSHAKE] => DetectedProtocol::PartialTls,
        _ if bytes.starts_with(HTTP2_PREFACE) => DetectedProtocol::Http2,
        _ => detect_http1(bytes),
    }
}

fn detect_tls(bytes: &[u8]) -> DetectedProtocol {
    let mut acceptor = Acceptor::default();
    let mut rest = bytes;
    while !rest.is_empty() && acceptor.read_tls(&mut rest).is_ok() {
        match acceptor.accept() {
            Ok(None) => {}
            Ok(Some(accepted)) => {
                let hello = accepted.client_hello();
                let Ok(server_name) = hello.server_name().map(str::parse).transpose() else {
                    return DetectedProtocol::MalformedTls;
                };
                let alpn_protocols = hello.alpn().into_iter().flatten().map(<[u8]>::to_vec).collect();
                return DetectedProtocol::Tls(ClientHello { server_name, alpn_protocols });
            }
            Err(_) => return DetectedProtocol::MalformedTls,
        }
    }
    if rest.is_empty() && bytes.len() < MAX_DETECTION_BYTES {
        DetectedProtocol::PartialTls
    } else {
        DetectedProtocol::MalformedTls
    }
}

/// Looks for an HTTP/1 request line. It is as lenient as any server, so that no request can pass as another protocol.
fn detect_http1(bytes: &[u8]) -> DetectedProtocol {
    let is_blank = |byte: &u8| byte.is_ascii_whitespace() || *byte == VERTICAL_TAB;
    let text = &bytes[bytes.iter().take_while(|byte| is_blank(byte)).count()..];
    let is_token = |byte: &&u8| byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(byte);
    let method_length = text.iter().take_while(is_token).count();
    if method_length > MAX_METHOD_LENGTH || text.get(method_length).is_some_and(|next| !is_blank(next)) {
        return DetectedProtocol::Other;
    }
    let has_http_version = |line: &[u8]| line.windows(5).any(|word| word.eq_ignore_ascii_case(b"HTTP/"));
    match memchr::memchr(b'\n', text) {
        Some(end) if has_http_version(&text[..end]) => DetectedProtocol::Http1,
        Some(_) => DetectedProtocol::Other,
        None if bytes.len() >= MAX_DETECTION_BYTES => DetectedProtocol::Http1,
        None => DetectedProtocol::Undecided,
    }
}

/// Whether a server's first bytes are an HTTP/2 SETTINGS frame, which it may send before the client has sent anything.
pub fn is_http2_server_preface(bytes: &[u8]) -> bool {
    // A frame header has a 24-bit length, a type, flags and a 32-bit stream id.
    matches!(bytes, [0, _, _, HTTP2_FRAME_SETTINGS, 0, 0, 0, 0, 0, ..])
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::proxy::tls::client_config;

    /// Returns the ClientHello that rustls sends to connect to `name`.
    fn client_hello(name: &'static str) -> Vec<u8> {
        let config = client_config(rustls::RootCertStore::empty()).unwrap();
        let mut client = rustls::ClientConnection::new(Arc::new(config), name.try_into().unwrap()).unwrap();
        let mut hello = Vec::new();
        client.write_tls(&mut hello).unwrap();
        hello
    }

    #[test]
    fn a_server_name_is_found_however_the_hello_is_cut() {
        let whole = client_hello("Api.Test");
        let in_tiny_records: Vec<u8> = whole[5..].iter().flat_map(|byte| [0x16, 3, 1, 0, 1, *byte]).collect();
        for hello in [whole, in_tiny_records] {
            assert!((1..hello.len()).all(|length| detect_protocol(&hello[..length]) == DetectedProtocol::PartialTls));
            assert_eq!(
                detect_protocol(&hello),
                DetectedProtocol::Tls(ClientHello { server_name: "api.test".parse().ok(), alpn_protocols: vec![] })
            );
        }
    }

    #[test]
    fn a_handshake_that_is_not_a_client_hello_is_malformed() {
        assert_eq!(detect_protocol(b"\x16\x03\x01\x00\x04\x02\0\0\0"), DetectedProtocol::MalformedTls);
    }

    #[test]
    fn loose_http_is_still_http_and_other_protocols_are_not() {
        for (bytes, expected) in [
            (&b"GET / HTTP/1.1\r\n"[..], DetectedProtocol::Http1),
            (b"\r\n\r\n get\t/  http/1.0\n", DetectedProtocol::Http1),
            (b"PRI * HTTP/2.0\r\n", DetectedProtocol::Http2),
            (b"GET /long", DetectedProtocol::Undecided),
            (b"", DetectedProtocol::Undecided),
            (b"SSH-2.0-OpenSSH_9 Debian\r\n", DetectedProtocol::Other),
            (b"*1\r\n$4\r\nPING\r\n", DetectedProtocol::Other),
            (b"\0\0\0\x08\x04\xd2\x16\x2f", DetectedProtocol::Other),
        ] {
            assert_eq!(detect_protocol(bytes), expected, "{}", bytes.escape_ascii());
        }
    }

    #[test]
    fn endless_blank_lines_count_as_http() {
        assert_eq!(detect_protocol(&vec![b'\n'; MAX_DETECTION_BYTES]), DetectedProtocol::Http1);
    }
}
