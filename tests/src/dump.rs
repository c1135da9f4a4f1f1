use std::fmt;

use crate::Host;

/// The stock tools, each after a line that names it. None of them creates a table.
const SCRIPT: &str = "
for tool in iptables-legacy ip6tables-legacy iptables-nft ip6tables-nft; do echo @$tool; $tool-save; done
echo @nft; nft --stateless list ruleset
echo @ipset; ipset save
echo @nfacct; nfacct list
echo @ipvs; if [ -e /proc/net/ip_vs ]; then ipvsadm --save -n; fi
echo @link; if [ -e /sys/class/net/kube-ipvs0 ]; then ip -brief address show kube-ipvs0; fi
";

/// Everything in a node's netfilter, as the stock tools print it, one fact a line:
///
/// ```text
/// ip6tables-legacy nat -A KUBE-MARK-MASQ -j MARK --set-xmark 0x4000/0x4000
/// nft ip kube-proxy chain services: ip daddr . meta l4proto . th dport vmap @service-ips
/// ipset add KUBE-CLUSTER-IP 10.96.0.10,udp:53
/// ipvs -A -t 10.96.0.11:80 -s rr
/// nfacct localhost_nps_accepted_pkts
/// link kube-ipvs0 10.96.0.11/32
/// ```
///
/// Dates, counters and hash seeds are left out. Rules keep their order within a chain; all else is sorted.
/// iptables-nft's tables appear twice, the second time as `nft` shows them.
#[derive(Clone, PartialEq, Eq)]
pub struct Dump(Vec<String>);

impl Host {
    #[track_caller]
    pub fn dump(&self) -> Dump {
        Dump::parse(&self.sh(SCRIPT))
    }
}

impl Dump {
    fn parse(text: &str) -> Self {
        // A stable sort by key, where the rules of a chain share a key.
        let mut facts: Vec<(String, String)> = Vec::new();
        let (mut tool, mut table, mut block) = ("", "", "");
        for raw in text.lines() {
            let line = raw.trim();
            if let Some(name) = raw.strip_prefix('@') {
                tool = name;
                continue;
            }
            if matches!(line, "" | "COMMIT" | "}") || line.starts_with('#') {
                continue;
            }
            let mut add = |key: Option<String>, fact: String| {
                let fact = format!("{tool} {fact}");
                facts.push((key.map_or_else(|| fact.clone(), |key| format!("{tool} {key}")), fact));
            };
            let words: Vec<_> = line.split_whitespace().collect();
            match (tool, &words[..]) {
                ("nft", ["table", ..]) => {
                    table = line.trim_start_matches("table ").trim_end_matches(" {");
                    add(None, table.into());
                }
                ("nft", _) if !raw.starts_with("\t\t") => {
                    block = line.trim_end_matches(" {");
                    add(None, format!("{table} {block}"));
                }
                ("nft", _) => add(Some(format!("{table} {block}:")), format!("{table} {block}: {line}")),
                ("ipset", ["create", ..]) => add(None, without_options(&words, &["initval", "hashsize"])),
                ("ipset" | "ipvs", _) => add(None, line.into()),
                ("nfacct", [.., name]) => add(None, name.trim_end_matches(';').into()),
                ("link", [name, state, addresses @ ..]) => {
                    [state].into_iter().chain(addresses).for_each(|word| add(None, format!("{name} {word}")));
                }
                (_, [name]) if name.starts_with('*') => table = &name[1..],
                (_, [chain, policy, _counters]) if chain.starts_with(':') => {
                    add(None, format!("{table} {chain} {policy}"));
                }
                (_, ["-A", chain, ..]) => add(Some(format!("{table} -A {chain}")), format!("{table} {line}")),
                _ => add(None, line.into()),
            }
        }
        facts.sort_by(|a, b| a.0.cmp(&b.0));
        Self(facts.into_iter().map(|(_, fact)| fact).collect())
    }

    pub fn lines(&self) -> &[String] {
        &self.0
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn contains(&self, text: &str) -> bool {
        self.0.iter().any(|line| line.contains(text))
    }

    pub fn filter(&self, keep: impl Fn(&str) -> bool) -> Self {
        Self(self.0.iter().filter(|line| keep(line)).cloned().collect())
    }

    /// The lines that hold `text`.
    pub fn matching(&self, text: &str) -> Self {
        self.filter(|line| line.contains(text))
    }

    /// The lines that do not hold `text`.
    pub fn without(&self, text: &str) -> Self {
        self.filter(|line| !line.contains(text))
    }

    /// With each run of lines that hold `text` sorted, for a chain whose order means nothing.
    pub fn unordered(mut self, text: &str) -> Self {
        self.0.chunk_by_mut(|a, b| a.contains(text) && b.contains(text)).for_each(<[_]>::sort);
        self
    }

    /// Like `assert_eq!`, but shows only what differs.
    #[track_caller]
    pub fn assert_same(&self, expected: &Dump) {
        if self == expected {
            return;
        }
        let only =
            |these: &Dump, those: &Dump| these.filter(|line| !those.0.iter().any(|other| other == line));
        let at = self.0.iter().zip(&expected.0).take_while(|(a, b)| a == b).count();
        panic!(
            "the kernel's state differs, first with {:?} in place of {:?}\n--- missing\n{}--- unexpected\n{}",
            self.0.get(at),
            expected.0.get(at),
            only(expected, self),
            only(self, expected),
        );
    }
}

fn without_options(words: &[&str], options: &[&str]) -> String {
    let dropped = |at: usize| words[at.saturating_sub(1)..=at].iter().any(|word| options.contains(word));
    (0..words.len()).filter(|&at| !dropped(at)).map(|at| words[at]).collect::<Vec<_>>().join(" ")
}

impl fmt::Display for Dump {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|line| writeln!(f, "{line}"))
    }
}

impl fmt::Debug for Dump {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\n{self}")
    }
}
