use std::fmt;

use serde::{Serialize, Serializer};

use crate::Mode;

/// A three-part version: of Kubernetes, the kernel or `nft`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Release {
    pub major: u32,
    pub minor: u32,
    pub patch: u32,
}

impl Release {
    pub const fn new(major: u32, minor: u32, patch: u32) -> Release {
        Release { major, minor, patch }
    }

    /// Reads `v1.34.3`, `1.31.4+k3s1` or `5.15.0-91-generic`. A missing third part is 0.
    pub fn parse(text: &str) -> Option<Release> {
        let text = text.trim().trim_start_matches(['v', 'V']);
        let numbers = text.split(|c: char| !c.is_ascii_digit() && c != '.').next()?;
        let mut parts = numbers.split('.').map(str::parse);
        let (major, minor) = (parts.next()?.ok()?, parts.next()?.ok()?);
        Some(Release { major, minor, patch: parts.next().and_then(Result::ok).unwrap_or(0) })
    }

    /// The mode that this kube-proxy release runs when none is set (KEP-5343).
    pub fn default_mode(self) -> Mode {
        if self >= Release::new(1, 40, 0) { Mode::Nftables } else { Mode::Iptables }
    }
}

impl fmt::Display for Release {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.major, self.minor, self.patch)
    }
}

impl Serialize for Release {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn vendor_suffixes_are_ignored() {
        for (text, expected) in [
            ("v1.34.3", Some((1, 34, 3))),
            ("v1.31.4+k3s1", Some((1, 31, 4))),
            ("v1.33.5-eks-3025e55", Some((1, 33, 5))),
            ("4.18.0-553.el8_10.x86_64\n", Some((4, 18, 0))),
            ("6.12-rc1", Some((6, 12, 0))),
            ("7", None),
            ("", None),
        ] {
            assert_eq!(Release::parse(text), expected.map(|(a, b, c)| Release::new(a, b, c)), "{text}");
        }
    }

    #[test]
    fn the_default_mode_changes_in_1_40() {
        assert_eq!(Release::new(1, 39, 9).default_mode(), Mode::Iptables);
        assert_eq!(Release::new(1, 40, 0).default_mode(), Mode::Nftables);
    }
}
