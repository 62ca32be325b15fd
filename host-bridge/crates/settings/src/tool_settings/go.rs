//! The file that `go env -w` writes.

use super::Ecosystem;
use super::reader::{Allowlist, Reader};

const ALLOWLIST: Allowlist = Allowlist {
    ecosystem: Some(Ecosystem::Go),
    registries: "GOPROXY",
    others: "
        CGO_ENABLED GO111MODULE GOAMD64 GOARCH GODEBUG GOEXPERIMENT GOFLAGS GOINSECURE GONOPROXY GONOSUMDB GOOS
        GOPRIVATE GOSUMDB GOTOOLCHAIN GOVCS",
};

pub(super) fn read(reader: &mut Reader) {
    let host = reader.host_path("GOENV").unwrap_or_else(|| reader.config_home("go/env"));
    let guest = reader.guest_path("GOENV").unwrap_or_else(|| reader.home(".config/go/env"));
    reader.carry(&host, &guest, |reader, text| {
        let pairs = text.lines().filter_map(|line| line.split_once('='));
        let kept =
            pairs.filter_map(|(key, value)| Some(format!("{key}={}\n", reader.value(&ALLOWLIST, &[key], value)?)));
        Some(kept.collect())
    });
}
