//! Digests, and reading that checks them.

use std::fmt;
use std::io::{self, Read};

use ring::digest::{Algorithm, Context, SHA256, SHA512};
use serde::{Deserialize, Serialize};
use vmtool_base::text::hex;

use super::malformed;

/// Such as `sha256:` and 64 hexadecimal digits, so it is safe in a file's name.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Digest(String);

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        Self(format!("sha256:{}", vmtool_base::stored::digest(bytes)))
    }

    pub fn hex(&self) -> &str {
        self.0.split_once(':').map_or("", |(_, hex)| hex)
    }

    fn algorithm(&self) -> &'static Algorithm {
        if self.0.starts_with("sha512:") { &SHA512 } else { &SHA256 }
    }

    pub fn check(&self, bytes: &[u8]) -> io::Result<()> {
        Checked::new(bytes, Some(self)).finish()
    }
}

impl TryFrom<String> for Digest {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let is_hex = |hex: &str| hex.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
        match text.split_once(':').map(|(algorithm, hex)| (algorithm, hex.len(), is_hex(hex))) {
            Some(("sha256", 64, true) | ("sha512", 128, true)) => Ok(Self(text)),
            _ => Err("a digest is neither SHA-256 nor SHA-512"),
        }
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

pub struct Checked<'d, R> {
    reader: R,
    expected: Option<(&'d Digest, Context)>,
}

impl<'d, R: Read> Checked<'d, R> {
    pub fn new(reader: R, expected: Option<&'d Digest>) -> Self {
        Self { reader, expected: expected.map(|digest| (digest, Context::new(digest.algorithm()))) }
    }

    /// Reads what is left, and compares.
    pub fn finish(mut self) -> io::Result<()> {
        io::copy(&mut self, &mut io::sink())?;
        match self.expected {
            Some((digest, context)) if hex(context.clone().finish()) != digest.hex() => Err(malformed(format!(
                "what should be {digest} has another digest, so it is damaged or was tampered with"
            ))),
            _ => Ok(()),
        }
    }
}

impl<R: Read> Read for Checked<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.reader.read(buffer)?;
        self.expected.iter_mut().for_each(|(_, context)| context.update(&buffer[..count]));
        Ok(count)
    }
}
