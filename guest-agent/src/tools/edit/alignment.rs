//! A shortest way from one list of lines to another, by Myers' greedy algorithm.
//!
//! There are often several. Searching forwards only, and removing before adding, picks the one that the `diff` npm
//! package picks; the usual search from both ends does not.

use std::iter;

use crate::tools::{Context, Failure};

/// Bounds time and memory (a bit each) when thousands of lines all change.
const MAX_STEPS: usize = 1 << 26;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Change {
    Kept,
    Removed,
    Added,
}

/// Every line of `old` and `new` in order, those that they share only once.
pub fn align<'a>(context: &Context, old: &[&'a str], new: &[&'a str]) -> Result<Vec<(Change, &'a str)>, Failure> {
    let moves = shortest_moves(old, new, MAX_STEPS, || context.cancel.is_cancelled());
    context.check_cancelled()?;
    Ok(moves.map_or_else(|| replace_middle(old, new), |moves| replay(old, new, &moves)))
}

fn common_start(old: &[&str], new: &[&str]) -> usize {
    iter::zip(old, new).take_while(|(a, b)| a == b).count()
}

/// The removals and additions, each to be made where the lines next differ. `None` if the search was given up.
fn shortest_moves(old: &[&str], new: &[&str], max_steps: usize, give_up: impl Fn() -> bool) -> Option<Vec<Change>> {
    // A path that has used x old lines and y new ones is on diagonal x - y + new.len(). Each round makes one more move
    // on every other diagonal, and `furthest` holds the greatest x that each has reached.
    let (origin, goal) = (new.len(), old.len());
    let mut furthest = vec![0; old.len() + new.len() + 1];
    furthest[origin] = common_start(old, new);
    let (mut low, mut high) = (origin, origin);
    let mut trail = Trail::default();
    loop {
        // A path that has used up one list can only go one way, and it beats all those that lie beyond it.
        let reached = || (low..=high).step_by(2);
        let out_of_old = reached().find(|&diagonal| furthest[diagonal] == old.len());
        let out_of_new = reached().filter(|&diagonal| furthest[diagonal] == diagonal).last();
        if reached().any(|diagonal| diagonal == goal) && furthest[goal] == old.len() {
            return Some(trail.moves_to(goal));
        }
        if trail.steps > max_steps || give_up() {
            return None;
        }
        let previous = low..=high;
        low = out_of_new.map_or_else(|| low - 1, |diagonal| diagonal + 1);
        high = out_of_old.map_or(high + 1, |diagonal| diagonal - 1);

        trail.start_round(low);
        for diagonal in (low..=high).step_by(2) {
            let neighbour = |other: usize| previous.contains(&other).then(|| furthest[other]);
            let by_removing = diagonal.checked_sub(1).and_then(neighbour).map(|x| x + 1);
            let by_adding = neighbour(diagonal + 1);
            let x = by_removing.max(by_adding)?;
            trail.record(by_adding == Some(x));
            furthest[diagonal] = x + common_start(old.get(x..)?, new.get(x + origin - diagonal..)?);
        }
    }
}

/// Which move led to each diagonal in each round.
#[derive(Default)]
struct Trail {
    /// Each round's lowest diagonal and first step.
    rounds: Vec<(usize, usize)>,
    added_bits: Vec<u64>,
    steps: usize,
}

impl Trail {
    fn start_round(&mut self, lowest_diagonal: usize) {
        self.rounds.push((lowest_diagonal, self.steps));
    }

    fn record(&mut self, added: bool) {
        self.added_bits.resize(self.steps / 64 + 1, 0);
        self.added_bits[self.steps / 64] |= u64::from(added) << (self.steps % 64);
        self.steps += 1;
    }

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

fn marked<'a>(change: Change, lines: &[&'a str]) -> impl Iterator<Item = (Change, &'a str)> {
    lines.iter().map(move |line| (change, *line))
}

fn replay<'a>(mut old: &[&'a str], mut new: &[&'a str], moves: &[Change]) -> Vec<(Change, &'a str)> {
    let mut lines = Vec::with_capacity(old.len() + moves.len());
    for &change in moves {
        let shared = common_start(old, new);
        lines.extend(marked(Change::Kept, &old[..shared]));
        (old, new) = (&old[shared..], &new[shared..]);
        let line = if change == Change::Added { new.split_off_first() } else { old.split_off_first() };
        lines.extend(line.map(|line| (change, *line)));
    }
    lines.extend(marked(Change::Kept, old));
    lines
}

/// A true but longer way: everything between the shared start and the shared end is replaced.
fn replace_middle<'a>(old: &[&'a str], new: &[&'a str]) -> Vec<(Change, &'a str)> {
    let (start, old) = old.split_at(common_start(old, new));
    let new = &new[start.len()..];
    let shared_end = iter::zip(old.iter().rev(), new.iter().rev()).take_while(|(a, b)| a == b).count();
    let (removed, end) = old.split_at(old.len() - shared_end);
    let added = &new[..new.len() - shared_end];
    let runs = [(Change::Kept, start), (Change::Removed, removed), (Change::Added, added), (Change::Kept, end)];
    runs.into_iter().flat_map(|(change, lines)| marked(change, lines)).collect()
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
    fn the_search_gives_up_at_its_budget() {
        assert_eq!(shortest_moves(&["a"; 50], &["b"; 50], 100, || false), None);
    }

    proptest! {
        #[test]
        fn alignments_are_true_and_the_search_finds_a_shortest(
            old in vec(select(&["a", "b", "c"][..]), 0..14),
            new in vec(select(&["a", "b", "c"][..]), 0..14),
        ) {
            let moves = shortest_moves(&old, &new, MAX_STEPS, || false).unwrap();
            prop_assert_eq!(moves.len(), old.len() + new.len() - 2 * longest_common_subsequence(&old, &new));
            for lines in [replay(&old, &new, &moves), replace_middle(&old, &new)] {
                let without = |unwanted| -> Vec<_> {
                    lines.iter().filter(|(change, _)| *change != unwanted).map(|(_, line)| *line).collect()
                };
                prop_assert_eq!(&without(Change::Added), &old);
                prop_assert_eq!(&without(Change::Removed), &new);
            }
        }
    }
}
