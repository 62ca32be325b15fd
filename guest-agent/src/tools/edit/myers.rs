//! Finds a shortest edit script between two lists of lines, with Myers' greedy diff algorithm.
//!
//! There are often several shortest scripts, and the result must be the one that Pi gets from the `diff` npm package.
//! Searching forwards only, and removing before adding, finds that one. The usual search from both ends does not.

use std::iter;

use crate::tools::context::ToolContext;
use crate::tools::error::ToolError;

/// The most steps that the search takes. This bounds its time, and its memory at one bit a step, when
/// thousands of lines all change.
const MAX_STEPS: usize = 1 << 26;

/// What happens to one line.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Change {
    Kept,
    Removed,
    Added,
}

/// Returns every line of `old` and `new` in order, with its change. A line that is kept appears once.
pub fn align<'a>(context: &ToolContext, old: &[&'a str], new: &[&'a str]) -> Result<Vec<(Change, &'a str)>, ToolError> {
    let moves = shortest_edit_script(old, new, MAX_STEPS, || context.cancel.is_cancelled());
    context.check_cancelled()?;
    match moves {
        Some(moves) => Ok(apply_edit_script(old, new, &moves)),
        None => Ok(replace_middle(old, new)),
    }
}

fn common_prefix_length(old: &[&str], new: &[&str]) -> usize {
    iter::zip(old, new).take_while(|(a, b)| a == b).count()
}

/// Returns the moves of a shortest edit script. Each is a removal or an addition, to be made where the
/// lines next differ.
///
/// Returns `None` if the search exceeds `max_steps` or is cancelled.
fn shortest_edit_script(
    old: &[&str],
    new: &[&str],
    max_steps: usize,
    is_cancelled: impl Fn() -> bool,
) -> Option<Vec<Change>> {
    // A path that has used x old lines and y new ones is on diagonal x - y + new.len(). Each round makes one more move
    // on every other diagonal, and `furthest` holds the greatest x that each has reached.
    let start_diagonal = new.len();
    let end_diagonal = old.len();
    let mut furthest = vec![0; old.len() + new.len() + 1];
    furthest[start_diagonal] = common_prefix_length(old, new);
    // The lowest and the highest diagonal of the latest round.
    let mut low = start_diagonal;
    let mut high = start_diagonal;
    let mut history = MoveHistory::default();
    loop {
        // A path that has used up one list can only move towards the end diagonal. No path on a diagonal further out
        // can overtake it, so those diagonals are dropped.
        let reached = || (low..=high).step_by(2);
        let out_of_old = reached().find(|&diagonal| furthest[diagonal] == old.len());
        let out_of_new = reached().filter(|&diagonal| furthest[diagonal] == diagonal).last();
        if reached().any(|diagonal| diagonal == end_diagonal) && furthest[end_diagonal] == old.len() {
            return Some(history.moves_to(end_diagonal));
        }
        if history.steps > max_steps || is_cancelled() {
            return None;
        }
        let previous = low..=high;
        low = match out_of_new {
            Some(diagonal) => diagonal + 1,
            None => low - 1,
        };
        high = match out_of_old {
            Some(diagonal) => diagonal - 1,
            None => high + 1,
        };

        history.start_round(low);
        for diagonal in (low..=high).step_by(2) {
            let neighbour = |other: usize| previous.contains(&other).then(|| furthest[other]);
            let by_removing = diagonal.checked_sub(1).and_then(neighbour).map(|x| x + 1);
            let by_adding = neighbour(diagonal + 1);
            let x = by_removing.max(by_adding)?;
            history.record(if by_adding == Some(x) { Change::Added } else { Change::Removed });
            furthest[diagonal] = x + common_prefix_length(old.get(x..)?, new.get(x + start_diagonal - diagonal..)?);
        }
    }
}

/// Records which move led to each diagonal in each round, so that the best path can be traced back.
#[derive(Default)]
struct MoveHistory {
    /// Each round's lowest diagonal and first step.
    rounds: Vec<(usize, usize)>,
    /// One bit for each step, which is set if its move was an addition.
    added_bits: Vec<u64>,
    steps: usize,
}

impl MoveHistory {
    fn start_round(&mut self, lowest_diagonal: usize) {
        self.rounds.push((lowest_diagonal, self.steps));
    }

    fn record(&mut self, change: Change) {
        self.added_bits.resize(self.steps / 64 + 1, 0);
        self.added_bits[self.steps / 64] |= u64::from(change == Change::Added) << (self.steps % 64);
        self.steps += 1;
    }

    /// Returns the moves of the path that ends on `diagonal` in the latest round.
    fn moves_to(&self, mut diagonal: usize) -> Vec<Change> {
        let mut moves = Vec::with_capacity(self.rounds.len());
        for (lowest_diagonal, first_step) in self.rounds.iter().rev() {
            let step = first_step + (diagonal - lowest_diagonal) / 2;
            let added = self.added_bits[step / 64] >> (step % 64) & 1 == 1;
            moves.push(if added { Change::Added } else { Change::Removed });
            diagonal = if added { diagonal + 1 } else { diagonal - 1 };
        }
        moves.reverse();
        moves
    }
}

fn with_change<'a>(change: Change, lines: &[&'a str]) -> impl Iterator<Item = (Change, &'a str)> {
    lines.iter().map(move |line| (change, *line))
}

/// Expands `moves` into the full list of lines, by keeping the lines that match before each move.
fn apply_edit_script<'a>(mut old: &[&'a str], mut new: &[&'a str], moves: &[Change]) -> Vec<(Change, &'a str)> {
    let mut lines = Vec::with_capacity(old.len() + moves.len());
    for &change in moves {
        let shared = common_prefix_length(old, new);
        lines.extend(with_change(Change::Kept, &old[..shared]));
        old = &old[shared..];
        new = &new[shared..];
        let line = if change == Change::Added { new.split_off_first() } else { old.split_off_first() };
        if let Some(line) = line {
            lines.push((change, *line));
        }
    }
    lines.extend(with_change(Change::Kept, old));
    lines
}

/// Returns a correct diff that may not be the shortest, in which everything between the common prefix and the common
/// suffix is replaced. It is the fallback for a search that takes too long.
fn replace_middle<'a>(old: &[&'a str], new: &[&'a str]) -> Vec<(Change, &'a str)> {
    let (start, old) = old.split_at(common_prefix_length(old, new));
    let new = &new[start.len()..];
    let shared_end = iter::zip(old.iter().rev(), new.iter().rev()).take_while(|(a, b)| a == b).count();
    let (removed, end) = old.split_at(old.len() - shared_end);
    let added = &new[..new.len() - shared_end];
    let runs = [(Change::Kept, start), (Change::Removed, removed), (Change::Added, added), (Change::Kept, end)];
    runs.into_iter().flat_map(|(change, lines)| with_change(change, lines)).collect()
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::select;

    use super::*;

    fn longest_common_subsequence(old: &[&str], new: &[&str]) -> usize {
        let mut row = vec![0; new.len() + 1];
        for line in old {
            let above = row.clone();
            for (column, other) in new.iter().enumerate() {
                row[column + 1] = if line == other { above[column] + 1 } else { row[column].max(above[column + 1]) };
            }
        }
        row[new.len()]
    }

    #[test]
    fn the_search_stops_at_its_step_limit() {
        assert_eq!(shortest_edit_script(&["a"; 50], &["b"; 50], 100, || false), None);
    }

    proptest! {
        #[test]
        fn both_diffs_are_correct_and_the_search_finds_a_shortest_one(
            old in vec(select(&["a", "b", "c"][..]), 0..14),
            new in vec(select(&["a", "b", "c"][..]), 0..14),
        ) {
            let moves = shortest_edit_script(&old, &new, MAX_STEPS, || false).unwrap();
            prop_assert_eq!(moves.len(), old.len() + new.len() - 2 * longest_common_subsequence(&old, &new));
            for lines in [apply_edit_script(&old, &new, &moves), replace_middle(&old, &new)] {
                let without = |unwanted| -> Vec<_> {
                    lines.iter().filter(|(change, _)| *change != unwanted).map(|(_, line)| *line).collect()
                };
                prop_assert_eq!(&without(Change::Added), &old);
                prop_assert_eq!(&without(Change::Removed), &new);
            }
        }
    }
}
