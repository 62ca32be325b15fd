//! Applies an allowlist to nested settings, as TOML and YAML files hold them.

use toml::{Table, Value};

use super::reader::{Allowlist, Reader};

/// Returns the part of `table` that may reach the guest. The items of a list have the key of the list.
pub(super) fn filter(reader: &mut Reader, allowlist: &Allowlist, table: &Table) -> Table {
    filter_table(reader, allowlist, &[], table)
}

fn filter_table(reader: &mut Reader, allowlist: &Allowlist, parents: &[&str], table: &Table) -> Table {
    let mut kept = Table::new();
    for (name, value) in table {
        if reader.is_harmless(name)
            && let Some(value) = filter_value(reader, allowlist, &[parents, &[name]].concat(), value)
        {
            kept.insert(name.clone(), value);
        }
    }
    kept
}

fn filter_value(reader: &mut Reader, allowlist: &Allowlist, key: &[&str], value: &Value) -> Option<Value> {
    match value {
        Value::String(text) => reader.value(allowlist, key, text).map(Value::String),
        Value::Table(table) => {
            Some(filter_table(reader, allowlist, key, table)).filter(|kept| !kept.is_empty()).map(Value::Table)
        }
        // A list is kept whole or not at all, because part of a command line means something else.
        Value::Array(items) => {
            let kept: Option<Vec<_>> = items.iter().map(|item| filter_value(reader, allowlist, key, item)).collect();
            kept.filter(|kept| !kept.is_empty()).map(Value::Array)
        }
        _ => allowlist.has(key).then(|| value.clone()),
    }
}

/// Returns the table at the nested key `path`.
pub(super) fn table_at<'t>(table: &'t Table, path: &[&str]) -> Option<&'t Table> {
    path.iter().try_fold(table, |table, name| table.get(*name)?.as_table())
}

/// Returns the string `name` in the table at `path`.
pub(super) fn text_at<'t>(table: &'t Table, path: &[&str], name: &str) -> Option<&'t str> {
    table_at(table, path)?.get(name)?.as_str()
}

/// Returns the keys of the table at `path`.
pub(super) fn keys_at<'t>(table: &'t Table, path: &[&str]) -> Vec<&'t str> {
    table_at(table, path).into_iter().flat_map(Table::keys).map(String::as_str).collect()
}

/// Sets the string `name` in the table at `path`, and creates the tables that are missing.
pub(super) fn insert_at(table: &mut Table, path: &[&str], name: &str, text: String) {
    let parent =
        path.iter().try_fold(table, |table, name| table.entry(*name).or_insert(Table::new().into()).as_table_mut());
    if let Some(parent) = parent {
        parent.insert(name.to_owned(), text.into());
    }
}
