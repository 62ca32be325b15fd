//! The `ls` tool, which lists one folder in the order of JavaScript's `localeCompare`.

use std::fs::{self, FileType};
use std::io;

use icu_collator::Collator;
use vmtool_protocol::tool::{LsArgs, ToolResult};

use super::context::ToolContext;
use super::error::ToolError;
use super::listing::{Listing, ListingText, item_limit};

const DEFAULT_LIMIT: usize = 500;
const LISTING_TEXT: ListingText = ListingText {
    when_empty: "(empty directory)",
    items: "entries",
    advice: "",
    limit_details_key: "entryLimitReached",
};

/// A name in the folder, with its sort key.
struct FolderEntry {
    name: String,
    lower_case_name: String,
    /// The type that `readdir` reported. It is `None` where a `stat` is needed: for a symlink, or a
    /// name that is not UTF-8.
    file_type: Option<FileType>,
}

pub fn run(context: &ToolContext, args: &LsArgs) -> Result<ToolResult, ToolError> {
    let folder = &context.target;
    let mut entries = read_entries(context).map_err(|error| match fs::metadata(folder) {
        Err(_) => ToolError::path_not_found(folder),
        Ok(metadata) if !metadata.is_dir() => ToolError::Message(format!("Not a directory: {}", folder.display())),
        Ok(_) => ToolError::Message(format!(
            "Cannot read directory: {}",
            ToolError::syscall_on_path(&error, "scandir", folder)
        )),
    })?;
    context.check_cancelled()?;
    let collator = Collator::try_new(Default::default(), Default::default())
        .map_err(|error| ToolError::Message(format!("Cannot sort the directory: {error}")))?;
    entries.sort_by(|a, b| collator.compare(&a.lower_case_name, &b.lower_case_name).then_with(|| a.name.cmp(&b.name)));

    // Pi leaves out whatever it cannot `stat`, which is everything in a folder that may be read but not entered.
    if fs::metadata(folder.join(".")).is_err() {
        entries.clear();
    }
    let mut listing = Listing::new(&LISTING_TEXT, item_limit(args.limit, DEFAULT_LIMIT));
    for FolderEntry { name, file_type, .. } in entries {
        context.check_cancelled()?;
        let file_type = file_type.or_else(|| Some(fs::metadata(folder.join(&name)).ok()?.file_type()));
        // A dangling symlink is skipped, but as in Pi it counts as a further entry once the listing is full.
        let counts = file_type.is_some() || listing.is_full();
        if counts && !listing.count_item() {
            break;
        }
        if let Some(file_type) = file_type {
            listing.push_row(&[&name, if file_type.is_dir() { "/" } else { "" }]);
        }
    }
    Ok(listing.finish())
}

/// Reads the folder's entries in any order. It stops early if the call is cancelled.
fn read_entries(context: &ToolContext) -> io::Result<Vec<FolderEntry>> {
    let mut entries = Vec::new();
    for entry in fs::read_dir(&context.target)? {
        if context.cancel.is_cancelled() {
            break;
        }
        let entry = entry?;
        let (name, file_type) = match entry.file_name().into_string() {
            Ok(name) => (name, entry.file_type().ok().filter(|file_type| !file_type.is_symlink())),
            Err(bytes) => (bytes.to_string_lossy().into_owned(), None),
        };
        entries.push(FolderEntry { lower_case_name: name.to_lowercase(), name, file_type });
    }
    Ok(entries)
}
