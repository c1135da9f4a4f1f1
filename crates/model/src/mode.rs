use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::printable;

/// A kube-proxy mode on Linux.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    Iptables,
    Ipvs,
    Nftables,
}

impl Mode {
    pub const ALL: [Mode; 3] = [Mode::Iptables, Mode::Ipvs, Mode::Nftables];

    pub fn as_str(self) -> &'static str {
        match self {
            Mode::Iptables => "iptables",
            Mode::Ipvs => "ipvs",
            Mode::Nftables => "nftables",
        }
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("\"{}\" is not a kube-proxy mode: use iptables, ipvs or nftables", printable(.0))]
pub struct UnknownMode(String);

impl FromStr for Mode {
    type Err = UnknownMode;

    fn from_str(text: &str) -> Result<Self, UnknownMode> {
        let text = text.trim();
        Mode::ALL
            .into_iter()
            .find(|mode| mode.as_str().eq_ignore_ascii_case(text))
            .ok_or_else(|| UnknownMode(text.chars().take(64).collect()))
    }
}

/// Where the kernel keeps a table: in x_tables, or in nf_tables.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Backend {
    Legacy,
    Nft,
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Backend::Legacy => "iptables-legacy",
            Backend::Nft => "iptables-nft",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn modes_parse_as_people_type_them() {
        assert_eq!(" NFTables\r\n".parse(), Ok(Mode::Nftables));
        assert_eq!("IPVS".parse(), Ok(Mode::Ipvs));
        let error = "nft\x1b[2J".parse::<Mode>().unwrap_err().to_string();
        assert_eq!(error, "\"nft\\u{1b}[2J\" is not a kube-proxy mode: use iptables, ipvs or nftables");
    }
}
