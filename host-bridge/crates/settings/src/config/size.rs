//! Sizes of memory and disks, as users write them.

use std::fmt;
use std::str::FromStr;

const MIB: u64 = 1 << 20;
/// The units with their sizes in bytes. The largest comes first, so that printing picks the largest that fits.
const UNITS: [(&str, u64); 4] = [("T", 1 << 40), ("G", 1 << 30), ("M", MIB), ("K", 1 << 10)];

/// A number of bytes, written as `2G`, `2048M`, `2GiB`, `1.5g` or `512 MB`. Every unit is binary; a bare number is MiB.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Size(u64);

impl Size {
    /// Returns a size of `mib` MiB.
    pub const fn from_mib(mib: u64) -> Self {
        Self(mib.saturating_mul(MIB))
    }

    /// The size in bytes.
    pub const fn bytes(self) -> u64 {
        self.0
    }

    pub(super) const fn rounded_down_to_mib(self) -> Self {
        Self::from_mib(self.0 / MIB)
    }
}

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        parse_bytes(text.trim())
            .map(Self)
            .ok_or_else(|| format!("{text:?} is not a size; write it like 512M, 2G or 1.5GiB (a bare number is MiB)"))
    }
}

impl fmt::Display for Size {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let exact_unit = UNITS.into_iter().find(|&(_, bytes)| self.0 >= bytes && self.0.is_multiple_of(bytes));
        let (unit, bytes) = exact_unit.unwrap_or(("B", 1));
        write!(formatter, "{}{unit}", self.0 / bytes)
    }
}

/// Parses a decimal number with an optional unit. It uses integer arithmetic, so the result is exact.
fn parse_bytes(text: &str) -> Option<u64> {
    let number = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let unit = unit_bytes(&text.strip_prefix(number)?.to_ascii_uppercase())?;
    let number = number.trim_end();
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits = format!("{whole}{fraction}");
    if !digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    let scale = 10u128.checked_pow(fraction.len().try_into().ok()?)?;
    (digits.parse::<u128>().ok()?.checked_mul(unit.into())? / scale).try_into().ok()
}

/// Returns the size in bytes of a unit, which is given in upper case.
fn unit_bytes(unit: &str) -> Option<u64> {
    match unit {
        "" => Some(MIB),
        "B" => Some(1),
        _ => UNITS
            .into_iter()
            .find(|(letter, _)| matches!(unit.strip_prefix(letter), Some("" | "B" | "IB")))
            .map(|(_, bytes)| bytes),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn every_usual_form_is_binary() {
        for (text, mib) in [("2G", 2048), ("2048M", 2048), ("2GiB", 2048), ("1.5g", 1536), ("512 MB", 512), ("64", 64)]
        {
            assert_eq!(text.parse(), Ok(Size::from_mib(mib)), "{text}");
        }
    }

    #[test]
    fn a_size_is_printed_in_the_largest_exact_unit() {
        assert_eq!(Size::from_mib(2048).to_string(), "2G");
        assert_eq!(Size::from_mib(1536).to_string(), "1536M");
    }

    #[test]
    fn other_texts_are_refused_with_examples() {
        for text in ["", "G", ".", "-1G", "+1G", "1e3", "1.2.3", "2X", "2Gi B", "inf", "99999999999T", "２G"] {
            assert!(text.parse::<Size>().unwrap_err().contains("512M"), "{text}");
        }
    }

    proptest! {
        #[test]
        fn what_is_printed_parses_back(bytes: u64, shift in 0..64u32) {
            let size = Size(bytes << shift);
            prop_assert_eq!(size.to_string().parse(), Ok(size));
        }
    }
}
