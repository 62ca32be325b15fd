//! Images in OCI layouts and archives, and the cache that holds their disks.

use super::{CACHE, cached_files, image, image_id, in_home, list_images, project};

#[test]
fn every_packing_of_an_image_gives_the_same_disk() {
    let project = project();
    project.host(
        "cd; copy() { skopeo --insecure-policy copy -q --tmpdir $TMPDIR oci:layout:layered \"$@\"; }
         copy docker-archive:saved.tar:app:v1; gzip -k saved.tar; zstd -q saved.tar; copy oci-archive:packed.tar
         copy oci:zstd:latest --dest-compress-format zstd; grep -rq tar+zstd zstd",
    );
    let mut sums = Vec::new();
    for name in ["layout:layered", "saved.tar", "saved.tar.gz:app:v1", "saved.tar.zst", "packed.tar", "zstd"] {
        let name = in_home(&project, name);
        let pull = image(&project, &["pull", &name]);
        assert!(pull.stderr.contains("layer 3 of 3") && pull.stdout.contains("is ready"), "{pull:?}");
        assert_eq!(list_images(&project)[0]["name"], name);
        sums.push(
            project.host(&format!("/usr/bin/env fsck.erofs --extract {CACHE}/*.erofs >&2; md5sum < {CACHE}/*.erofs")),
        );
        image(&project, &["rm", &name]).ok();
        assert_eq!(cached_files(&project), "\n");
    }
    assert!(sums.iter().all(|sum| *sum == sums[0]), "{sums:?}");
}

#[test]
fn two_names_share_a_disk_until_both_are_removed() {
    let project = project();
    let names = ["layout:busybox", "copy:busybox"];
    project.host("cp -r ~/layout ~/copy");
    for name in names {
        image(&project, &["pull", &in_home(&project, name)]).ok();
    }
    let id = image_id(&project, "busybox");
    assert!(
        list_images(&project).iter().all(|entry| entry["id"] == id)
            && image(&project, &["ls"]).ok().contains(&id[7..19])
    );
    assert_eq!(cached_files(&project), "erofs json json\n");
    project.host("rm -r ~/copy");
    image(&project, &["rm", &in_home(&project, names[1])]).ok();
    assert_eq!(cached_files(&project), "erofs json\n");
    image(&project, &["rm", &id[7..19], "absent"]).refused("no image absent is cached");
    image(&project, &["rm", &id[7..19]]).ok();
    assert_eq!(cached_files(&project), "\n");
}

#[test]
fn an_unusable_image_is_refused_and_leaves_nothing() {
    let project = project();
    project.host(
        "cd; echo text > text.tar; tar -cf files.tar text.tar; mkfifo fifo.tar
         skopeo --insecure-policy copy -q --tmpdir $TMPDIR oci:layout:busybox docker-archive:changed.tar
         head -c 500000 changed.tar > cut.tar; printf xx | dd of=changed.tar bs=1 seek=500000 conv=notrunc status=none",
    );
    for (name, cause) in [
        ("absent", "no such file or folder"),
        ("layout", "its tags are arm, busybox, layered, musl"),
        ("layout:arm", "it is for linux/arm64"),
        ("text.tar", "not a tar archive"),
        ("files.tar", "no index.json or manifest.json"),
        ("fifo.tar", "cannot use the image"),
        ("cut.tar", "cannot use the image"),
        ("changed.tar", "damaged or was tampered with"),
    ] {
        project.exec(&["--image", &in_home(&project, name)], "touch ran").refused(cause);
    }
    project.host("ln -s ~/layout link");
    image(&project, &["pull", "Upper case"]).refused("[REGISTRY/]NAME[:TAG]");
    project.exec(&["--image", "./link:busybox"], "touch ran").refused("a symlink that the VM can change");
    assert_eq!((cached_files(&project), project.host("ls")), ("\n".into(), "link\n".into()));
}
