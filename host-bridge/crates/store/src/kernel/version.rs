//! Compares the releases of Linux, as `uname -r` prints them.

use std::io;

/// The first Linux version that can kill a cgroup and has everything that the file server relies on.
const MIN_VERSION: [u32; 2] = [5, 15];

/// Returns the numbers in a release such as `6.8.0-31-generic`, by which releases can be compared.
pub fn version_numbers(release: &str) -> Vec<u32> {
    release.split(|character: char| !character.is_ascii_digit()).filter_map(|number| number.parse().ok()).collect()
}

/// Fails if `release` is too old for a guest.
pub fn check_version(release: &str) -> io::Result<()> {
    if version_numbers(release)[..] < MIN_VERSION[..] {
        return Err(io::Error::other(format!("Linux {release} is older than {}.{}", MIN_VERSION[0], MIN_VERSION[1])));
    }
    Ok(())
}
