//! Lists the extension's files, which the binary embeds.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::{env, fs};

fn main() -> Result<(), Box<dyn Error>> {
    let extension = Path::new(&env::var("CARGO_MANIFEST_DIR")?).join("../extension").canonicalize()?;
    for input in ["src", "package.json"] {
        println!("cargo::rerun-if-changed={}", extension.join(input).display());
    }
    list_extension(&extension, &PathBuf::from(env::var("OUT_DIR")?))
}

fn list_extension(extension: &Path, out: &Path) -> Result<(), Box<dyn Error>> {
    let mut names = vec![PathBuf::from("package.json")];
    for entry in fs::read_dir(extension.join("src"))? {
        names.push(Path::new("src").join(entry?.file_name()));
    }
    names.sort();
    let entries: Vec<_> =
        names.iter().map(|name| format!("({name:?}, include_str!({:?}))", extension.join(name))).collect();
    Ok(fs::write(out.join("extension.rs"), format!("&[{}]", entries.join(", ")))?)
}
