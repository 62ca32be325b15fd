//! Builds the guest's agent, which the binary embeds.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

fn main() -> Result<(), Box<dyn Error>> {
    let repository = Path::new(&env::var("CARGO_MANIFEST_DIR")?).join("../../..").canonicalize()?;
    for input in ["guest-agent/src", "guest-agent/Cargo.toml", "protocol", "trace", "Cargo.toml", "Cargo.lock"] {
        println!("cargo::rerun-if-changed={}", repository.join(input).display());
    }
    build_agent(&repository, &PathBuf::from(env::var("OUT_DIR")?))
}

/// The agent must be static, which takes its own flags and so its own run of cargo.
fn build_agent(repository: &Path, out: &Path) -> Result<(), Box<dyn Error>> {
    let target = env::var("TARGET")?;
    // Beside the profiles' folders, so that all of them, and clippy, share one build.
    let target_dir = out.ancestors().nth(4).ok_or("OUT_DIR is not inside a target folder")?.join("agent");
    let status = Command::new(env::var("CARGO")?)
        .args(["build", "--locked", "--package", "vmtool-guest-agent", "--profile", "guest", "--target", &target])
        .arg("--target-dir")
        .arg(&target_dir)
        .current_dir(repository)
        .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static\x1f-Crelocation-model=static")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()?;
    if !status.success() {
        return Err("cannot build the guest's agent; it needs a static C library (libc6-dev, or glibc-static)".into());
    }
    fs::copy(target_dir.join(target).join("guest/vmtool-guest-agent"), out.join("agent"))?;
    Ok(())
}
