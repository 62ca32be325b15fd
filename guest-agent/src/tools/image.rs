//! Tells from a file's first bytes whether it is an image that a model can be shown.

/// How many bytes at the start of a file are examined.
pub const SNIFFED_BYTES: usize = 4100;

const PNG_SIGNATURE: &[u8] = b"\x89PNG\r\n\x1a\n";

/// Returns the MIME type of the image that begins with `start`, or `None` if it is not a supported image.
pub fn mime_type(start: &[u8]) -> Option<&'static str> {
    let start = start.get(..SNIFFED_BYTES).unwrap_or(start);
    match start {
        // JPEG-LS starts with JPEG's signature, but JPEG decoders cannot read it.
        [0xff, 0xd8, 0xff, 0xf7, ..] => None,
        [0xff, 0xd8, 0xff, ..] => Some("image/jpeg"),
        [b'G', b'I', b'F', b'8', b'7' | b'9', b'a', ..] => Some("image/gif"),
        [b'R', b'I', b'F', b'F', _, _, _, _, b'W', b'E', b'B', b'P', ..] => Some("image/webp"),
        [b'B', b'M', ..] => has_bmp_headers(start)?.then_some("image/bmp"),
        _ => is_still_png(start.strip_prefix(PNG_SIGNATURE)?).then_some("image/png"),
    }
}

/// Whether `chunks`, which follow the signature, start with a valid header and are not those of an animated PNG.
fn is_still_png(mut chunks: &[u8]) -> bool {
    // Each chunk has a length, a type and a CRC around its data.
    const FRAMING_BYTES: usize = 12;
    if !chunks.starts_with(b"\0\0\0\x0dIHDR") {
        return false;
    }
    // In an animated PNG, an `acTL` chunk comes before the first `IDAT` chunk.
    while let (Some(length), Some(chunk_type)) = (bytes_at(chunks, 0), bytes_at(chunks, 4)) {
        match &chunk_type {
            b"acTL" => return false,
            b"IDAT" => break,
            _ => chunks = chunks.get(FRAMING_BYTES + u32::from_be_bytes(length) as usize..).unwrap_or_default(),
        }
    }
    true
}

/// Whether the BMP headers are plausible, since plain text can start with "BM" too. Returns `None` if
/// they are truncated.
fn has_bmp_headers(start: &[u8]) -> Option<bool> {
    const FILE_HEADER_BYTES: u64 = 14;
    let u32_at = |offset| bytes_at(start, offset).map(|bytes| u64::from(u32::from_le_bytes(bytes)));
    let u16_at = |offset| bytes_at(start, offset).map(u16::from_le_bytes);
    let file_size = u32_at(2)?;
    let pixels_offset = u32_at(10)?;
    let info_bytes = u32_at(14)?;
    // The size of the info header identifies its version, and so its layout.
    let planes_offset = match info_bytes {
        12 => 22,
        40..=124 => 26,
        _ => return Some(false),
    };
    let pixels_are_in_file =
        pixels_offset >= FILE_HEADER_BYTES + info_bytes && (file_size == 0 || pixels_offset < file_size);
    if !pixels_are_in_file || u16_at(planes_offset)? != 1 {
        return Some(false);
    }
    let bits_per_pixel = u16_at(planes_offset + 2)?;
    Some(matches!(bits_per_pixel, 1 | 4 | 8 | 16 | 24 | 32))
}

fn bytes_at<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_animated_png_is_not_an_image() {
        let png = |chunk: &[u8]| [PNG_SIGNATURE, b"\0\0\0\x0dIHDR", &[0; 17], b"\0\0\0\0", chunk].concat();
        assert_eq!(mime_type(&png(b"IDAT")), Some("image/png"));
        assert_eq!(mime_type(&png(b"acTL")), None);
    }

    const BMP_HEADERS: &[u8] = b"BM\x3a\0\0\0\0\0\0\0\x36\0\0\0\x28\0\0\0\x01\0\0\0\x01\0\0\0\x01\0\x18\0";

    #[test]
    fn a_bmp_is_recognised_only_with_complete_headers() {
        assert_eq!(mime_type(BMP_HEADERS), Some("image/bmp"));
        assert!((0..BMP_HEADERS.len()).all(|length| mime_type(&BMP_HEADERS[..length]).is_none()));
    }

    #[test]
    fn text_that_starts_with_bm_is_not_an_image() {
        assert_eq!(mime_type(b"BMW makes cars, and motorcycles too"), None);
    }
}
