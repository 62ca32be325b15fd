//! `ls`: the entries of one folder, in the order of JavaScript's `localeCompare`.

use std::fs::{self, FileType};
use std::io;

use icu_collator::Collator;
use vmtool_protocol::tool::{LsArgs, ToolResult};

use super::listing::{Listing, Wording, item_limit};
use super::{Context, Failure};

const DEFAULT_LIMIT: usize = 500;
const WORDING: Wording =
    Wording { nothing: "(empty directory)", items: "entries", advice: "", limit_field: "entryLimitReached" };

struct Entry {
    name: String,
    lower_case_name: String,
    /// Known only where the folder's own record of it saves a `stat`.
    file_type: Option<FileType>,
}

pub fn run(context: &Context, args: &LsArgs) -> Result<ToolResult, Failure> {
    let folder = &context.target;
    let mut entries = read_entries(context).map_err(|error| match fs::metadata(folder) {
        Err(_) => Failure::path_not_found(folder),
        Ok(metadata) if !metadata.is_dir() => Failure::Message(format!("Not a directory: {}", folder.display())),
        Ok(_) => {
            Failure::Message(format!("Cannot read directory: {}", Failure::of_path_call(&error, "scandir", folder)))
        }
    })?;
    context.check_cancelled()?;
    let collator = Collator::try_new(Default::default(), Default::default())
        .map_err(|error| Failure::Message(format!("Cannot sort the directory: {error}")))?;
    entries.sort_by(|a, b| collator.compare(&a.lower_case_name, &b.lower_case_name).then_with(|| a.name.cmp(&b.name)));

    // Pi leaves out whatever it cannot `stat`, which is everything in a folder that may be read but not entered.
    if fs::metadata(folder.join(".")).is_err() {
        entries.clear();
    }
    let mut listing = Listing::new(&WORDING, item_limit(args.limit, DEFAULT_LIMIT));
    for Entry { name, file_type, .. } in entries {
        context.check_cancelled()?;
        let file_type = file_type.or_else(|| Some(fs::metadata(folder.join(&name)).ok()?.file_type()));
        // Past the limit even a dangling link counts as one more entry.
        if (file_type.is_some() || listing.is_full()) && !listing.admit() {
            break;
        }
        if let Some(file_type) = file_type {
            listing.push_row(&[&name, if file_type.is_dir() { "/" } else { "" }]);
        }
    }
    Ok(listing.finish())
}

fn read_entries(context: &Context) -> io::Result<Vec<Entry>> {
    let entries = fs::read_dir(&context.target)?.take_while(|_| !context.cancel.is_cancelled());
    entries
        .map(|entry| {
            let entry = entry?;
            let (name, file_type) = match entry.file_name().into_string() {
                Ok(name) => (name, entry.file_type().ok().filter(|file_type| !file_type.is_symlink())),
                Err(bytes) => (bytes.to_string_lossy().into_owned(), None),
            };
            Ok(Entry { lower_case_name: name.to_lowercase(), name, file_type })
        })
        .collect()
}
