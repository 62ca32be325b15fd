//! The self-test's checks, which between them use every device.

use std::fs;
use std::time::{Duration, Instant, SystemTime};

use serde_json::json;
use vmtool_base::{shutdown, stored, text};

use super::test_bed::{ECHO_SERVER, Guest, Outcome, Start, TestBed};

/// The lines in the data that the checks move, which makes it about 1.3 MB.
const LINES: u32 = 200_000;
/// How much memory the guest fills and frees for the balloon.
const BALLOON_MIB: u64 = 256;
/// The guest loads the balloon's driver after half a minute, and reports free memory bit by bit.
const BALLOON_TIMEOUT: Duration = Duration::from_secs(180);

type Check = fn(&TestBed, &Guest) -> Outcome<()>;

/// Each check with its name for programs and its title.
pub const DEVICES: [(&str, &str, Check); 8] = [
    ("processors", "Every processor computes correctly, all at once", processors),
    ("clock", "The guest's clock agrees with the host's", clock),
    ("files", "Files and their changes pass both ways", files),
    ("vsock", "A large call passes over vsock", vsock),
    ("disk", "The disk returns what was written", disk),
    ("network", "Data passes through the network both ways", network),
    ("entropy", "The entropy device gives bytes", entropy),
    ("clones", "Two VMs get different boot ids and random bytes", clones),
];

/// Returns what `seq` prints for [`LINES`].
fn data() -> String {
    (1..=LINES).map(|line| format!("{line}\n")).collect()
}

/// Returns what `sha256sum` prints for [`data`] on its input.
fn digest_line() -> String {
    format!("{}  -", stored::sha256_hex(data().as_bytes()))
}

fn expect(found: &str, wanted: &str) -> Outcome<()> {
    if found != wanted {
        return Err(format!("expected '{}', but got '{}'", text::excerpt(wanted), text::excerpt(found)).into());
    }
    Ok(())
}

fn processors(bed: &TestBed, guest: &Guest) -> Outcome<()> {
    let script = format!(
        "for ((cpu = 0; cpu < $(nproc); cpu++)); do taskset -c $cpu sh -c 'seq {LINES} | sha256sum' & done; wait"
    );
    expect(&guest.sh(&script)?, &vec![digest_line(); bed.size.cpus.into()].join("\n"))
}

fn clock(_: &TestBed, guest: &Guest) -> Outcome<()> {
    let now = || SystemTime::UNIX_EPOCH.elapsed().map(|time| time.as_secs());
    // A call sets the clock, so only a wait shows whether it runs at the right rate.
    let (before, seen, after) = (now()?, guest.sh("sleep 2; date +%s")?.parse::<u64>()?, now()?);
    if after < before + 2 || !(before + 1..=after + 1).contains(&seen) {
        return Err(
            format!("a wait of 2 s took from {before} to {after} on the host, and until {seen} in the VM").into()
        );
    }
    Ok(())
}

fn files(bed: &TestBed, guest: &Guest) -> Outcome<()> {
    let file = bed.workspace.join("shared");
    guest.sh(&format!("seq {LINES} > shared; cat shared > /dev/null"))?;
    expect(&fs::read_to_string(&file)?, &data())?;
    fs::write(&file, "changed on the host\n")?;
    expect(&guest.sh("cat shared; rm shared")?, "changed on the host")
}

fn vsock(_: &TestBed, guest: &Guest) -> Outcome<()> {
    guest.tool("write", json!({"path": "/tmp/sent", "content": data()}))?;
    expect(&guest.sh("sha256sum < /tmp/sent")?, &digest_line())
}

fn disk(_: &TestBed, guest: &Guest) -> Outcome<()> {
    let script = format!("seq {LINES} > /tmp/disk; sync; dd if=/tmp/disk iflag=direct bs=1M status=none | sha256sum");
    expect(&guest.sh(&script)?, &digest_line())
}

fn network(_: &TestBed, guest: &Guest) -> Outcome<()> {
    let (name, port) = ECHO_SERVER;
    let script = format!("exec 3<>/dev/tcp/{name}/{port}; seq {LINES} >&3 & head -n {LINES} <&3 | sha256sum");
    expect(&guest.sh(&script)?, &digest_line())
}

fn entropy(_: &TestBed, guest: &Guest) -> Outcome<()> {
    let script = "cat /sys/class/misc/hw_random/rng_current; head -c 300 /dev/hwrng | wc -c";
    expect(&guest.sh(script)?, "virtio_rng.0\n300")
}

fn clones(bed: &TestBed, _: &Guest) -> Outcome<()> {
    let files = ["/proc/sys/kernel/random/uuid", "/proc/sys/kernel/random/boot_id"];
    let sample = || bed.run(Start::Default, &["exec", "--", "cat", files[0], files[1]]);
    let (first, second) = (sample()?, sample()?);
    if first.lines().count() != files.len() || first.lines().any(|line| second.contains(line)) {
        return Err(format!("they got '{}' and '{}'", text::one_line(&first), text::one_line(&second)).into());
    }
    Ok(())
}

/// Checks that the session's processes shrink when the guest frees memory.
pub fn balloon(guest: &Guest) -> Outcome<()> {
    guest.sh(&format!("dd if=/dev/zero of=/dev/shm/held bs=1M count={BALLOON_MIB} status=none"))?;
    let peak = resident_kib(guest.info.pid);
    guest.sh("rm /dev/shm/held")?;
    let start = Instant::now();
    while resident_kib(guest.info.pid) + (BALLOON_MIB << 10) / 2 > peak {
        if start.elapsed() > BALLOON_TIMEOUT {
            let cure = "if the kernel was cached without the balloon's driver, run 'vmtool setup --force'";
            return Err(format!("less than half of {BALLOON_MIB} MiB has come back; {cure}").into());
        }
        shutdown::check()?;
        std::thread::sleep(Duration::from_millis(200));
    }
    // A VM that has crashed gives its memory back too, and the next call would start another.
    guest.sh("test -e /tmp/disk").map(drop).map_err(|_| "the VM has stopped".into())
}

/// Returns the resident memory of the largest descendant of a process, which is the one that runs the guest.
fn resident_kib(pid: u32) -> u64 {
    let field = |status: &str, name: &str| {
        status.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse::<u64>().ok())
    };
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let statuses = entries.filter_map(|entry| fs::read_to_string(entry.path().join("status")).ok());
    let processes: Vec<_> = statuses
        .filter_map(|status| Some((field(&status, "Pid:")?, field(&status, "PPid:")?, field(&status, "VmRSS:")?)))
        .collect();
    let mut parents = vec![u64::from(pid)];
    let mut largest = 0;
    while let Some(parent) = parents.pop() {
        for (child, _, resident) in processes.iter().filter(|(_, its_parent, _)| *its_parent == parent) {
            parents.push(*child);
            largest = largest.max(*resident);
        }
    }
    largest
}
