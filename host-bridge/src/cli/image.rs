//! `vmtool image`.

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use serde_json::json;
use vmtool_base::text::{self, mebibytes};
use vmtool_base::user::{User, canonical_so_far};
use vmtool_settings::image_name::ImageName;
use vmtool_settings::{Options, Settings};
use vmtool_store::CachePolicy;
use vmtool_store::image::{CachedImage, Image, ImageRecord, ImageStore, Progress};
use vmtool_trace::OrTrace;

use super::{Exit, print, print_notice};

/// How many digits of an image's id are shown, and the fewest by which an image can be named.
const SHORT_ID_LENGTH: usize = 12;

#[derive(clap::Subcommand)]
pub enum ImageCommand {
    /// Download an image, or its newest version, and convert it to a disk for the VM
    Pull {
        /// The image, written as for --image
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
        /// The images to remove, each by its name or its id, as `vmtool image list` shows them
        #[arg(value_name = "REF", required = true)]
        names: Vec<String>,
    },
}

pub fn run(command: ImageCommand, user: User) -> Exit {
    match command {
        ImageCommand::Pull { name } => pull(name, user),
        ImageCommand::List { json } => list(&ImageStore::of(&user), json),
        ImageCommand::Rm { names } => remove(&ImageStore::of(&user), &names),
    }
}

fn short_id(record: &ImageRecord) -> &str {
    &record.id.hex()[..SHORT_ID_LENGTH]
}

fn pull(name: ImageName, user: User) -> Exit {
    let settings = Settings::resolve_base(&Options::default(), user)?;
    let pulled = if io::stderr().is_terminal() {
        // Line wrapping is turned off, so that each report replaces all of the last.
        let overwrite = |line: &str| {
            write!(io::stderr(), "\r\x1b[K\x1b[?7l{}\x1b[?7h", text::one_line(line)).ok_or_trace("show the progress");
        };
        let pulled = Image::obtain(
            &name,
            &settings,
            CachePolicy::Refresh,
            &Progress::new(&overwrite, Duration::from_millis(100)),
        );
        overwrite("");
        pulled
    } else {
        Image::obtain(&name, &settings, CachePolicy::Refresh, &Progress::in_lines(&print_notice))
    };
    let Image { record, .. } = pulled?;
    print(&format!("{} is ready ({}).", text::one_line(&record.name), short_id(&record)))?;
    Ok(0)
}

fn list(store: &ImageStore, as_json: bool) -> Exit {
    let images = store.list();
    let pulled = |record: &ImageRecord| humantime::format_rfc3339_seconds(record.pulled).to_string();
    if as_json {
        // Programs read this, so fields may only be added.
        let mut objects = Vec::new();
        for CachedImage { record, disk_bytes } in &images {
            objects.push(json!({"name": record.name, "id": record.id, "bytes": disk_bytes, "pulled": pulled(record)}));
        }
        print(&serde_json::to_string_pretty(&objects)?)?;
    } else if images.is_empty() {
        print("No image is cached; 'vmtool image pull REF' or --image fetches one.")?;
    } else {
        let mut rows = vec![["IMAGE", "ID", "SIZE", "PULLED"].map(String::from)];
        for CachedImage { record, disk_bytes } in &images {
            rows.push([record.name.clone(), short_id(record).to_owned(), mebibytes(*disk_bytes), pulled(record)]);
        }
        print(&text::table(&rows))?;
    }
    Ok(0)
}

/// Removes the images that `names` refer to. If one of the names is unknown, it removes none.
fn remove(store: &ImageStore, names: &[String]) -> Exit {
    let is_named_by = |record: &ImageRecord, given: &str| {
        let name = match ImageName::parse_argument(given) {
            Ok(ImageName::Local(path)) => canonical_so_far(&path).display().to_string(),
            other => other.map(|name| name.to_string()).unwrap_or_default(),
        };
        let digits = given.strip_prefix("sha256:").unwrap_or(given);
        record.name == name || (digits.len() >= SHORT_ID_LENGTH && record.id.hex().starts_with(digits))
    };
    let cached: Vec<_> = store.list().into_iter().map(|image| image.record).collect();
    if let Some(unknown) = names.iter().find(|given| !cached.iter().any(|record| is_named_by(record, given))) {
        return Err(format!("no image {unknown} is cached; 'vmtool image list' shows those that are").into());
    }
    for record in cached.iter().filter(|record| names.iter().any(|given| is_named_by(record, given))) {
        let freed = store.remove(&record.name)?;
        print(&format!("Removed {}, which freed {}.", text::one_line(&record.name), mebibytes(freed)))?;
    }
    Ok(0)
}
