//! What both sides had after the last transfer. Users keep these, so a change of form takes a new version.

use std::io::{self};
use std::path::PathBuf;

use serde_json::{Value, json};
use vmtool_base::stored;
use vmtool_settings::Settings;

use super::FarFolder;
use super::entry::Listing;

const VERSION: u64 = 1;

pub struct Base {
    file: PathBuf,
    heading: Value,
    pub entries: Listing,
}

impl Base {
    pub fn load(settings: &Settings, far: &FarFolder) -> io::Result<Self> {
        let key = json!([settings.workspace(), far.path, far.identity]).to_string();
        let file =
            settings.user().state().join("transfers").join(stored::digest(key.as_bytes())).with_extension("json");
        let unusable = |why: String| io::Error::other(format!("cannot use {}: {why}", file.display()));
        let damaged = |error: serde_json::Error| {
            unusable(format!("{error}; remove it, and files that differ count as conflicts"))
        };
        let entries = match std::fs::read(&file) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Listing::new(),
            bytes => {
                let mut stored: Value =
                    serde_json::from_slice(&bytes.map_err(|error| unusable(error.to_string()))?).map_err(damaged)?;
                if let Some(newer) = stored["version"].as_u64().filter(|version| *version > VERSION) {
                    return Err(unusable(format!(
                        "it is version {newer}, and this vmtool reads {VERSION}; upgrade vmtool"
                    )));
                }
                serde_json::from_value(stored.get_mut("entries").map(Value::take).unwrap_or_default())
                    .map_err(damaged)?
            }
        };
        Ok(Self {
            file,
            heading: json!({"version": VERSION, "workspace": settings.workspace(), "farWorkspace": far.path}),
            entries,
        })
    }

    /// If this is missed, the next transfer finds the files equal and catches up.
    pub fn save(mut self) -> io::Result<()> {
        self.heading["entries"] = json!(self.entries);
        stored::replace(&self.file, self.heading.to_string()).map_err(|error| {
            io::Error::other(format!("cannot write {}: {error}; make room there", self.file.display()))
        })
    }
}
