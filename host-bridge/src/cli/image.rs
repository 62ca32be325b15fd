//! `vmtool image`.

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use serde_json::json;
use vmtool_base::text::{self, mebibytes};
use vmtool_base::user::{User, canonical_so_far};
use vmtool_settings::image_name::ImageName;
use vmtool_settings::{Options, Settings};
use vmtool_store::image::{Image, Progress, Record, Store};

use super::{Exit, print, tell};

/// The digits of an id that are shown.
const SHORT_ID: usize = 12;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Fetch an image, or its newest version, and make its disk
    Pull {
        /// As for --image
        #[arg(value_name = "REF", value_parser = ImageName::parse_argument)]
        name: ImageName,
    },
    /// List the cached images
    #[command(visible_alias = "ls")]
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Remove images from the cache
    Rm {
        /// Each a name or an id, as the list has them
        #[arg(value_name = "REF", required = true)]
        names: Vec<String>,
    },
}

pub fn run(command: Command, user: User) -> Exit {
    match command {
        Command::Pull { name } => pull(name, user),
        Command::List { json } => list(&Store::of(&user), json),
        Command::Rm { names } => remove(&Store::of(&user), &names),
    }
}

fn short_id(record: &Record) -> &str {
    &record.id.hex()[..SHORT_ID]
}

fn pull(name: ImageName, user: User) -> Exit {
    let settings = Settings::resolve_base(&Options::default(), user)?;
    let pulled = if io::stderr().is_terminal() {
        // Line wrapping is turned off, so that each report replaces all of the last.
        let overwrite =
            |line: &str| write!(io::stderr(), "\r\x1b[K\x1b[?7l{}\x1b[?7h", text::one_line(line)).unwrap_or_default();
        let pulled = Image::obtain(&name, &settings, true, &Progress::new(&overwrite, Duration::from_millis(100)));
        overwrite("");
        pulled
    } else {
        Image::obtain(&name, &settings, true, &Progress::in_lines(&tell))
    };
    let Image { record, .. } = pulled?;
    print(&format!("{} is ready ({}).", text::one_line(&record.name), short_id(&record)))?;
    Ok(0)
}

fn list(store: &Store, as_json: bool) -> Exit {
    let images = store.list();
    let pulled = |record: &Record| humantime::format_rfc3339_seconds(record.pulled).to_string();
    // Programs read this: fields may only be added.
    let object = |(record, bytes): &(Record, u64)| json!({"name": record.name, "id": record.id, "bytes": bytes, "pulled": pulled(record)});
    let row = |(record, bytes): &(Record, u64)| {
        [record.name.clone(), short_id(record).to_owned(), mebibytes(*bytes), pulled(record)]
    };
    print(&match images.is_empty() {
        _ if as_json => serde_json::to_string_pretty(&images.iter().map(object).collect::<Vec<_>>())?,
        true => "No image is cached; 'vmtool image pull REF' or --image fetches one.".to_owned(),
        false => text::table(
            &[["IMAGE", "ID", "SIZE", "PULLED"].map(String::from)]
                .into_iter()
                .chain(images.iter().map(row))
                .collect::<Vec<_>>(),
        ),
    })?;
    Ok(0)
}

fn remove(store: &Store, names: &[String]) -> Exit {
    let is_meant = |record: &Record, given: &str| {
        let name = match ImageName::parse_argument(given) {
            Ok(ImageName::Local(path)) => canonical_so_far(&path).display().to_string(),
            other => other.map(|name| name.to_string()).unwrap_or_default(),
        };
        let digits = given.strip_prefix("sha256:").unwrap_or(given);
        record.name == name || (digits.len() >= SHORT_ID && record.id.hex().starts_with(digits))
    };
    let cached: Vec<_> = store.list().into_iter().map(|(record, _)| record).collect();
    if let Some(unknown) = names.iter().find(|given| !cached.iter().any(|record| is_meant(record, given))) {
        return Err(format!("no image {unknown} is cached; 'vmtool image list' shows those that are").into());
    }
    for record in cached.iter().filter(|record| names.iter().any(|given| is_meant(record, given))) {
        print(&format!(
            "Removed {}, which freed {}.",
            text::one_line(&record.name),
            mebibytes(store.remove(&record.name)?)
        ))?;
    }
    Ok(0)
}
