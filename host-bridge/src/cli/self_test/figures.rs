//! The self-test's measurements. They are those of `scripts/bench` that need no other sandbox to compare with.

use std::collections::BTreeMap;
use std::time::Instant;

use serde_json::{Value, json};

use super::report::{Report, Unit};
use super::test_bed::{Guest, Outcome, Start, TestBed};

const WORKLOADS: &str = include_str!("workloads.sh");
/// The files in the archive. The titles below name this number.
const FILES: u32 = 1000;
/// A call is so short that it is timed this many times in each round.
const CALLS_PER_ROUND: usize = 30;

/// Adds every figure to `report`.
pub fn measure(bed: &TestBed, guest: &Guest, rounds: usize, report: &mut Report) -> Outcome<()> {
    starts(bed, rounds, report)?;
    guest.sh(&format!("{WORKLOADS}\nmake_archive {FILES}"))?;
    if report.machine == "kvm" {
        exits(bed, guest, report)?;
    }
    small_files(guest, rounds, report)?;
    stat_beside_fsync(guest, rounds, report)?;
    tool_calls(guest, rounds, report)
}

/// Calls `round` for each round, and returns the median of each of its values. The values of one round take turns, so a
/// noisy moment falls on all alike.
fn medians<const N: usize>(rounds: usize, mut round: impl FnMut() -> Outcome<[f64; N]>) -> Outcome<[f64; N]> {
    let mut samples = (0..rounds).map(|_| round()).collect::<Outcome<Vec<_>>>()?;
    Ok(std::array::from_fn(|index| {
        samples.sort_by(|a, b| a[index].total_cmp(&b[index]));
        samples[(rounds - 1) / 2][index].midpoint(samples[rounds / 2][index])
    }))
}

/// Returns the milliseconds that `work` takes.
fn timed<T>(work: impl FnOnce() -> Outcome<T>) -> Outcome<f64> {
    let start = Instant::now();
    work()?;
    Ok(start.elapsed().as_secs_f64() * 1000.0)
}

/// Runs functions of [`WORKLOADS`], and returns the time that they print, in milliseconds.
fn timed_in_guest(guest: &Guest, script: &str) -> Outcome<f64> {
    Ok(guest.sh(&format!("{WORKLOADS}\n{script}"))?.parse::<f64>()? / 1000.0)
}

/// Returns the sum of the counts that `method` reports.
fn total(guest: &Guest, method: &str) -> Outcome<f64> {
    Ok(guest.request::<BTreeMap<String, f64>>(method, json!({}))?.values().fold(0.0, |sum, count| sum + count))
}

fn starts(bed: &TestBed, rounds: usize, report: &mut Report) -> Outcome<()> {
    let time = |start| timed(|| bed.run(start, &["exec", "--", "true"]));
    let [restored, cold] = medians(rounds, || Ok([time(Start::Default)?, time(Start::Cold)?]))?;
    report.add_figure("startFromSnapshot", "Start from the snapshot, run `true`, exit", restored, Unit::Milliseconds);
    report.add_figure("startCold", "Start cold, run `true`, exit", cold, Unit::Milliseconds);
    Ok(())
}

fn exits(bed: &TestBed, guest: &Guest, report: &mut Report) -> Outcome<()> {
    let exits = |guest: &Guest| total(guest, "unstable/exitCounts");
    let [restored, cold] = [Start::Default, Start::Cold].map(|start| exits(&bed.serve(start)?));
    report.add_figure("exitsFromSnapshot", "Exits to user space in a start from the snapshot", restored?, Unit::Count);
    report.add_figure("exitsCold", "Exits to user space in a cold start", cold?, Unit::Count);

    let requests = || total(guest, "unstable/requestCounts");
    let (exits_before, requests_before) = (exits(guest)?, requests()?);
    timed_in_guest(guest, "stat_alone")?;
    let per_request = (exits(guest)? - exits_before) / (requests()? - requests_before);
    report.add_figure("exitsPerRequest", "Exits to user space for each FUSE request", per_request, Unit::Count);
    Ok(())
}

fn small_files(guest: &Guest, rounds: usize, report: &mut Report) -> Outcome<()> {
    let time = |script| timed_in_guest(guest, script);
    let [untar, grep, delete] =
        medians(rounds, || Ok([time("timed untar")?, time("search; search; timed search")?, time("timed delete")?]))?;
    report.add_figure("untar", "untar 1,000 small files", untar, Unit::Milliseconds);
    report.add_figure("warmGrep", "Warm `grep -r` in them", grep, Unit::Milliseconds);
    report.add_figure("delete", "Delete them", delete, Unit::Milliseconds);
    Ok(())
}

fn stat_beside_fsync(guest: &Guest, rounds: usize, report: &mut Report) -> Outcome<()> {
    let time = |script| timed_in_guest(guest, script);
    let [alone, beside] = medians(rounds, || Ok([time("stat_alone")?, time("stat_beside_fsync")?]))?;
    report.add_figure("stat", "A `stat` that reaches the file server", alone, Unit::Milliseconds);
    report.add_figure("statBesideFsync", "The same beside an `fsync` of 64 MiB", beside / alone, Unit::Ratio);
    Ok(())
}

fn tool_calls(guest: &Guest, rounds: usize, report: &mut Report) -> Outcome<()> {
    let time = |tool, arguments| timed(|| guest.tool(tool, arguments));
    let times = medians(rounds * CALLS_PER_ROUND, || {
        Ok([
            timed(|| guest.request::<Value>("unstable/ping", json!({})))?,
            time("write", json!({"path": "note", "content": "one\n".repeat(50) + "two\n"}))?,
            time("edit", json!({"path": "note", "oldText": "two", "newText": "three"}))?,
            time("read", json!({"path": "note"}))?,
            time("ls", json!({}))?,
            time("bash", json!({"command": "true"}))?,
        ])
    })?;
    let names = [
        ("roundTrip", "An empty round trip to the guest"),
        ("write", "The `write` tool"),
        ("edit", "The `edit` tool"),
        ("read", "The `read` tool"),
        ("ls", "The `ls` tool"),
        ("bash", "The `bash` tool with `true`"),
    ];
    for ((name, title), time) in names.into_iter().zip(times) {
        report.add_figure(name, title, time, Unit::Milliseconds);
    }
    Ok(())
}
