//! Reads a YAML document into the tree that TOML files are read into. Every scalar is a string, as it is for Yarn.

use std::collections::BTreeMap;

use saphyr_parser::{Event, Parser};
use toml::{Table, Value};

const MAX_DEPTH: usize = 32;
/// How much the aliases of one document may add to it. Nested ones could otherwise fill the memory.
const MAX_ALIAS_WEIGHT: usize = 200_000;

/// Returns the top mapping of the first document, without its empty values, or `None` if `text` is no such document.
pub(crate) fn parse(text: &str) -> Option<Table> {
    // The anchor and the items of each collection that is open. A mapping's items are its keys and values in turn.
    let mut open: Vec<(usize, Vec<Value>)> = Vec::new();
    let mut anchors = BTreeMap::new();
    let mut alias_budget = MAX_ALIAS_WEIGHT;
    for event in Parser::new_from_str(text) {
        let (anchor, value) = match event.ok()?.0 {
            Event::SequenceStart(anchor, _) | Event::MappingStart(anchor, _) => {
                open.push((anchor, Vec::new()));
                if open.len() > MAX_DEPTH {
                    return None;
                }
                continue;
            }
            Event::SequenceEnd => open.pop().map(|(anchor, items)| (anchor, Value::Array(items)))?,
            Event::MappingEnd => open.pop().map(|(anchor, items)| (anchor, to_table(&items).into()))?,
            Event::Scalar(text, _, anchor, _) => (anchor, Value::from(&*text)),
            Event::Alias(anchor) => {
                let value = anchors.get(&anchor)?;
                alias_budget = alias_budget.checked_sub(weight(value))?;
                (0, value.clone())
            }
            _ => continue,
        };
        if anchor != 0 {
            anchors.insert(anchor, value.clone());
        }
        match open.last_mut() {
            Some((_, items)) => items.push(value),
            None => return value.as_table().cloned(),
        }
    }
    Some(Table::new())
}

/// Returns about how many bytes `value` takes as text.
fn weight(value: &Value) -> usize {
    2 + match value {
        Value::Array(items) => items.iter().map(weight).sum(),
        Value::Table(table) => table.iter().map(|(key, value)| key.len() + weight(value)).sum(),
        other => other.as_str().map_or(0, str::len),
    }
}

fn to_table(items: &[Value]) -> Table {
    let pairs = items.chunks_exact(2).filter(|pair| !matches!(pair[1].as_str(), Some("" | "~")));
    pairs.filter_map(|pair| Some((pair[0].as_str()?.to_owned(), pair[1].clone()))).collect()
}
