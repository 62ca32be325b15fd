//! Tests of building disks. Each disk is read back by `fsck.erofs`, which `scripts/test` installs.

use std::io::Write;
use std::process::Command;

use proptest::prelude::*;

use super::*;
use crate::image::digest::Digest;
use crate::image::limits::LIMITS;
use crate::image::source::Blob;

/// Builds a tar archive. Each line is a path, followed by nothing for a folder, `=CONTENT` for a file, `->TARGET` for a
/// symlink, or `=>TARGET` for a hard link.
fn archive(lines: &[impl AsRef<str>]) -> Vec<u8> {
    let mut builder = tar::Builder::new(Vec::new());
    for line in lines.iter().map(AsRef::as_ref) {
        let kinds = [("=>", EntryType::Link), ("->", EntryType::Symlink), ("=", EntryType::Regular)];
        let parsed = kinds.into_iter().find_map(|(sign, kind)| Some((line.split_once(sign)?, kind)));
        let ((path, rest), kind) = parsed.unwrap_or(((line, ""), EntryType::Directory));
        let (content, link) = if kind.is_file() { (rest, "") } else { ("", rest) };
        builder.append_pax_extensions([("path", path.as_bytes()), ("linkpath", link.as_bytes())]).unwrap();
        let mut header = Header::new_ustar();
        header.set_entry_type(kind);
        header.set_mode(0o755);
        header.set_size(content.len() as u64);
        builder.append_data(&mut header, "x", content.as_bytes()).unwrap();
    }
    builder.into_inner().unwrap()
}

/// Returns a layer whose blob is `packed`, and which claims to decompress to `plain`.
fn layer(packed: Vec<u8>, plain: &[u8]) -> Layer {
    let (size, digest) = (packed.len() as u64, Some(Digest::of(&packed)));
    let open = Box::new(move || Ok(Box::new(io::Cursor::new(packed.clone())) as _));
    Layer { blob: Blob { size, digest, open }, diff_id: Digest::of(plain) }
}

fn plain_layer(lines: &[impl AsRef<str>]) -> Layer {
    layer(archive(lines), &archive(lines))
}

/// Builds a disk, extracts it, and returns what `script` prints in the extracted folder.
fn inspect(layers: &[Layer], limits: UnpackLimits, script: &str) -> Result<String, String> {
    let folder = tempfile::tempdir().unwrap();
    let file = File::create(folder.path().join("disk")).unwrap();
    build(layers, &file, limits, &Progress::in_lines(&|_| {})).map_err(|error| error.to_string())?;
    let script = format!("fsck.erofs --extract=out disk >&2; cd out; {script}");
    let output = Command::new("sh").args(["-ec", &script]).env("LC_ALL", "C").current_dir(&folder).output().unwrap();
    assert!(output.status.success(), "is erofs-utils installed? {}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout).unwrap())
}

/// Builds a disk, and returns `PATH:CONTENT` for each file in it.
fn files(layers: &[&[&str]]) -> Result<String, String> {
    let layers: Vec<_> = layers.iter().map(|lines| plain_layer(lines)).collect();
    inspect(&layers, LIMITS, "grep -r '' . | cut -c3- | sort | tr '\\n' ' '")
}

#[test]
fn whiteouts_hide_only_lower_layers_in_any_order() {
    let lower = ["a/gone=1", "a/stays=2", "b/old=3", "b/deep/old=4", "c/old=5", "d=6"];
    let upper = ["a/.wh.gone=", "b/deep/new=7", "b/.wh..wh..opq=", "b/new=8", "c/new=9", ".wh.c=", ".wh.d=", "d/e=0"];
    assert_eq!(files(&[&lower, &upper]).unwrap(), "a/stays:2 b/deep/new:7 b/new:8 c/new:9 d/e:0 ");
}

#[test]
fn a_whiteout_does_not_follow_a_symlink() {
    assert_eq!(files(&[&["a/x=1", "b/x=2"], &["a->b", "a/.wh.x="]]).unwrap(), "b/x:2 ");
}

#[test]
fn a_hard_link_keeps_its_content_when_the_first_name_goes() {
    assert_eq!(files(&[&["a=1", "b=>a"], &["c=>./b", "a=2"], &[".wh.b="]]).unwrap(), "a:2 c:1 ");
}

#[test]
fn paths_and_symlinks_stay_inside_the_image() {
    let layer =
        ["../../a=1", "/b=2", "up->../../..", "up/c=3", "top->/d", "top/e=4", "usr/lib", "lib->usr/lib", "lib/f=5"];
    assert_eq!(files(&[&layer]).unwrap(), "a:1 b:2 c:3 d/e:4 usr/lib/f:5 ");
}

#[test]
fn a_large_folder_has_all_its_names() {
    let mut names: Vec<_> =
        (0..900).map(|number| format!("{}{number}", ["!", "-", "z"][number % 3].repeat(1 + number % 250))).collect();
    let layer = plain_layer(&names.iter().map(|name| format!("{name}=")).collect::<Vec<_>>());
    names.sort();
    assert_eq!(inspect(&[layer], LIMITS, "ls").unwrap(), names.join("\n") + "\n");
}

#[test]
fn gzip_and_zstd_may_come_in_several_frames() {
    let whole = archive(&["a=1", "b=2"]);
    let gzip = |part: &[u8]| {
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), Default::default());
        encoder.write_all(part).and_then(|()| encoder.finish()).unwrap()
    };
    let zstd = |part: &[u8]| {
        let frame = ruzstd::encoding::compress_to_vec(part, ruzstd::encoding::CompressionLevel::Fastest);
        [&frame[..], &[0x50, 0x2a, 0x4d, 0x18, 2, 0, 0, 0, 7, 7]].concat()
    };
    for packed in [whole.chunks(700).flat_map(gzip).collect(), whole.chunks(700).flat_map(zstd).collect()] {
        assert_eq!(inspect(&[layer(packed, &whole)], LIMITS, "cat a b").unwrap(), "12");
    }
}

#[test]
fn each_error_names_its_layer_and_its_cause() {
    let whole = archive(&["a=1"]);
    let mut other_blob = plain_layer(&["a=1"]);
    other_blob.blob.digest = Some(Digest::of(b""));
    let long = format!("{}=", "n".repeat(256));
    for (layer, limits, cause) in [
        (layer(archive(&["a=2"]), &whole), LIMITS, "has another digest"),
        (other_blob, LIMITS, "has another digest"),
        (layer(whole[..1536].to_vec(), &whole[..1536]), LIMITS, "a: it is cut short"),
        (layer(vec![1; 600], &[1; 600]), LIMITS, "not a tar archive"),
        (plain_layer(&["a=1", "a/b=2"]), LIMITS, "a/b: one of its parents is not a folder"),
        (plain_layer(&["a->a", "a/b=2"]), LIMITS, "not a folder"),
        (plain_layer(&["a", "b=>a"]), LIMITS, "hard link to nothing, or to a folder"),
        (plain_layer(&[long]), LIMITS, "longer than 255 bytes"),
        (plain_layer(&["a=1"]), UnpackLimits { bytes: 2000, ..LIMITS }, "unpacks to more than"),
        (plain_layer(&["a/b/c=1"]), UnpackLimits { entries: 2, ..LIMITS }, "more than 2 entries"),
        (plain_layer(&["a->long"]), UnpackLimits { metadata_bytes: 4, ..LIMITS }, "of names and attributes"),
    ] {
        let message = inspect(&[layer], limits, "").unwrap_err();
        assert!(message.starts_with("layer 1: ") && message.contains(cause), "{cause}: {message}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(200))]

    #[test]
    fn any_layers_give_a_valid_disk_or_an_error(
        layers in prop::collection::vec(prop::collection::vec("([ab]/|\\.\\./){0,2}([ab]|\\.wh\\.[ab]|\\.wh\\.\\.wh\\.\\.opq)(|=x|(->|=>)/?[ab](/[ab])?)", 0..5), 0..4),
        damage in prop::option::weighted(0.3, any::<(prop::sample::Index, u8)>()),
    ) {
        let damaged = |lines: &Vec<String>| {
            let mut bytes = archive(lines);
            if let Some((position, byte)) = damage {
                *position.get_mut(&mut bytes) = byte;
            }
            layer(bytes.clone(), &bytes)
        };
        if let Ok(whiteouts) = inspect(&layers.iter().map(damaged).collect::<Vec<_>>(), LIMITS, "find . -name '.wh.*' -type f") {
            prop_assert_eq!(whiteouts, "");
        }
    }
}

#[test]
fn a_disk_that_is_exported_and_built_again_has_the_same_files() {
    let long = "n".repeat(200);
    let mut lines = vec!["a/b=one".to_owned(), "a/c=>a/b".to_owned(), format!("{long}->../{long}//x"), "e=".to_owned()];
    lines.extend((0..400).map(|number| format!("many/file-{number}={number}")));
    let disk = tempfile::tempfile().unwrap();
    build(&[plain_layer(&lines)], &disk, LIMITS, &Progress::in_lines(&|_| {})).unwrap();
    let mut exported = Vec::new();
    write_tar(&disk, &mut exported).unwrap();
    let describe = |layer| inspect(&[layer], LIMITS, "find . -printf '%p %y %m %l\\n' | sort; grep -r '' . | sort");
    assert_eq!(describe(layer(exported.clone(), &exported)).unwrap(), describe(plain_layer(&lines)).unwrap());
}
