//! OCI content digests, and a reader that verifies them.

use std::fmt;
use std::io::{self, Read};

use ring::digest::{Algorithm, Context, SHA256, SHA512};
use serde::{Deserialize, Serialize};
use vmtool_base::text::hex;

use super::malformed;

/// A digest, such as `sha256:` followed by 64 hexadecimal digits. Its form is validated, so it is safe to use in a file
/// name.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Digest(String);

impl Digest {
    /// Returns the SHA-256 digest of `bytes`.
    pub fn of(bytes: &[u8]) -> Self {
        Self(format!("sha256:{}", vmtool_base::stored::sha256_hex(bytes)))
    }

    /// The hexadecimal digits, without the algorithm's name.
    pub fn hex(&self) -> &str {
        self.0.split_once(':').map_or("", |(_, hex)| hex)
    }

    fn algorithm(&self) -> &'static Algorithm {
        if self.0.starts_with("sha512:") { &SHA512 } else { &SHA256 }
    }

    /// Fails unless `bytes` have this digest.
    pub fn verify(&self, bytes: &[u8]) -> io::Result<()> {
        VerifyingReader::new(bytes, Some(self)).finish()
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

/// A reader that hashes what is read through it. Nothing is verified until [`Self::finish`] is called.
pub struct VerifyingReader<'d, R> {
    reader: R,
    expected: Option<(&'d Digest, Context)>,
}

impl<'d, R: Read> VerifyingReader<'d, R> {
    /// If no digest is `expected`, any content is accepted.
    pub fn new(reader: R, expected: Option<&'d Digest>) -> Self {
        Self { reader, expected: expected.map(|digest| (digest, Context::new(digest.algorithm()))) }
    }

    /// Reads the rest of the input, and fails unless the whole had the expected digest.
    pub fn finish(mut self) -> io::Result<()> {
        io::copy(&mut self, &mut io::sink())?;
        let Some((digest, context)) = self.expected else { return Ok(()) };
        if hex(context.finish()) != digest.hex() {
            return Err(malformed(format!(
                "the content listed as {digest} has another digest, so it is damaged or was tampered with"
            )));
        }
        Ok(())
    }
}

impl<R: Read> Read for VerifyingReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.reader.read(buffer)?;
        if let Some((_, context)) = &mut self.expected {
            context.update(&buffer[..count]);
        }
        Ok(count)
    }
}
