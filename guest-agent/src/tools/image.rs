//! Tells from a file's first bytes whether it is an image that a model can be shown.

/// How much of a file decides.
pub const SNIFFED_BYTES: usize = 4100;

const PNG_SIGNATURE: &[u8] = b"\x89PNG\r\n\x1a\n";

pub fn mime_type(start: &[u8]) -> Option<&'static str> {
    let start = start.get(..SNIFFED_BYTES).unwrap_or(start);
    match start {
        // JPEG-LS shares JPEG's signature, but no decoder.
        [0xff, 0xd8, 0xff, 0xf7, ..] => None,
        [0xff, 0xd8, 0xff, ..] => Some("image/jpeg"),
        [b'G', b'I', b'F', b'8', b'7' | b'9', b'a', ..] => Some("image/gif"),
        [b'R', b'I', b'F', b'F', _, _, _, _, b'W', b'E', b'B', b'P', ..] => Some("image/webp"),
        [b'B', b'M', ..] => has_bmp_headers(start)?.then_some("image/bmp"),
        _ => is_still_png(start.strip_prefix(PNG_SIGNATURE)?).then_some("image/png"),
    }
}

fn is_still_png(mut chunks: &[u8]) -> bool {
    const FRAMING_BYTES: usize = 12;
    if !chunks.starts_with(b"\0\0\0\x0dIHDR") {
        return false;
    }
    // An animation announces itself before the first pixels.
    while let (Some(length), Some(kind)) = (field(chunks, 0), field(chunks, 4)) {
        match &kind {
            b"acTL" => return false,
            b"IDAT" => break,
            _ => chunks = chunks.get(FRAMING_BYTES + u32::from_be_bytes(length) as usize..).unwrap_or_default(),
        }
    }
    true
}

/// Plain text can start with "BM" too, so the headers must make sense. `None` if they are cut short.
fn has_bmp_headers(start: &[u8]) -> Option<bool> {
    const FILE_HEADER_BYTES: u64 = 14;
    let long = |offset| field(start, offset).map(|bytes| u64::from(u32::from_le_bytes(bytes)));
    let short = |offset| field(start, offset).map(u16::from_le_bytes);
    let (file_size, pixels_offset, info_bytes) = (long(2)?, long(10)?, long(14)?);
    let planes_offset = match info_bytes {
        12 => 22,
        40..=124 => 26,
        _ => return Some(false),
    };
    Some(
        pixels_offset >= FILE_HEADER_BYTES + info_bytes
            && (file_size == 0 || pixels_offset < file_size)
            && short(planes_offset)? == 1
            && matches!(short(planes_offset + 2)?, 1 | 4 | 8 | 16 | 24 | 32),
    )
}

fn field<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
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

    #[test]
    fn a_bmp_needs_more_than_its_two_letters() {
        let bmp = b"BM\x3a\0\0\0\0\0\0\0\x36\0\0\0\x28\0\0\0\x01\0\0\0\x01\0\0\0\x01\0\x18\0";
        assert_eq!(mime_type(bmp), Some("image/bmp"));
        assert!((0..bmp.len()).all(|length| mime_type(&bmp[..length]).is_none()));
        assert_eq!(mime_type(b"BMW makes cars, and motorcycles too"), None);
    }
}
