//! Cleanup and restore, on parts of kube-proxy's rules among generated neighbours.

use std::{collections::HashSet, fs};

use fastrand::Rng;
use proxyshift_lab::{Backend, Capture, Host, Sandbox, fixture};

use super::{cases, one_in, pick};
use crate::scenes::{is_kube_proxys, rules};

const BUILT_IN: [(&str, &[&str]); 3] = [
    ("filter", &["INPUT", "FORWARD", "OUTPUT"]),
    ("nat", &["PREROUTING", "OUTPUT", "POSTROUTING"]),
    ("mangle", &["PREROUTING", "FORWARD"]),
];

/// Each is a letter, a case or a table away from one of kube-proxy's, or awkward to write down.
const CHAINS: [&str; 14] = [
    "KUBE-SVC-AAAAAAAAAAAAAAA",
    "KUBE-SEP-AAAAAAAAAAAAAAAAA",
    "KUBE-EXT-AAAAAAAAAAAAAAA1",
    "KUBE-SVC-aaaaaaaaaaaaaaaa",
    "KUBE-HP-AAAAAAAAAAAAAAAA",
    "KUBE-SERVICES2",
    "KUBE-SERVICE",
    "kube-services",
    "MY-KUBE-FORWARD",
    "KUBE-MARK-DROP",
    "KUBE-",
    "Dienste-für-alle",
    "A\\B'C",
    "A\"B",
];

/// With any of these, a jump to kube-proxy's chain is not kube-proxy's jump.
const TESTS: [&str; 11] = [
    "-p tcp",
    "-p udp --dport 53",
    "-m limit --limit 5/s",
    "-m limit --limit 7/s",
    "-m mark --mark 0x4000/0x4000",
    "-m addrtype --dst-type LOCAL",
    "-m conntrack ! --ctstate NEW",
    "-m conntrack --ctstate NEW,RELATED",
    "-m conntrack --ctstate NEW --ctproto tcp",
    "-m conntrack --ctstate NEW --ctdir REPLY",
    "-m statistic --mode nth --every 2 --packet 0",
];

const COMMENTS: [&str; 9] = [
    "kubernetes service portals ",
    "Kubernetes forwarding rules",
    "x\" -j KUBE-SERVICES",
    "-j KUBE-POSTROUTING",
    "one \" quote",
    "it's \\",
    "two\n-A KUBE-MARK-MASQ -j RETURN",
    "サービス\t#",
    "cali:6gwbT8clXdHdC1b1",
];

const NATIVE_TABLES: [&str; 6] = [
    "inet kube-proxy",
    "ip kube-proxy2",
    "ip6 kube_proxy",
    "ip KUBE-PROXY",
    "inet filter",
    "ip proxyshifted",
];

/// One family of one backend, and the captured lines that were loaded there.
struct Stack {
    program: String,
    loaded: Vec<(String, String)>,
}

impl Stack {
    fn lines<'a>(&'a self, table: &'a str) -> impl Iterator<Item = &'a str> {
        self.loaded.iter().filter(move |(within, _)| within == table).map(|(_, line)| line.as_str())
    }

    fn chains<'a>(&'a self, table: &'a str) -> Vec<&'a str> {
        let declared = self.lines(table).filter_map(|line| line.strip_prefix(':')?.split(' ').next());
        declared.filter(|name| name.starts_with("KUBE-")).collect()
    }

    /// A position in a built-in chain, up to just behind kube-proxy's last rule.
    fn position(&self, rng: &mut Rng, table: &str, chain: &str) -> usize {
        let rules = self.lines(table).filter(|line| line.starts_with(&format!("-A {chain} ")));
        rng.usize(1..=rules.count() + 1)
    }
}

fn quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

/// In each stack: nothing, one mode or one mode over the other, whole or with rules missing.
fn load_kube_proxys(rng: &mut Rng, node: &Host) -> Vec<Stack> {
    node.sh("ipset restore <\"$FIXTURES/rich-ipvs.ipset\"
             nfacct add ct_state_invalid_dropped_pkts; nfacct add localhost_nps_accepted_pkts");
    if rng.bool() {
        node.load(Capture::Nftables);
    }
    let mut stacks = Vec::new();
    for (backend, family) in
        Backend::ALL.map(|backend| [(backend, "iptables"), (backend, "ip6tables")]).concat()
    {
        let mut stack = Stack { program: format!("{family}-{}", backend.name()), loaded: Vec::new() };
        let histories: [&[&str]; 6] =
            [&[], &["iptables"], &["iptables"], &["ipvs"], &["iptables", "ipvs"], &["ipvs", "iptables"]];
        for mode in pick(rng, &histories) {
            let capture = fs::read_to_string(fixture(&format!("rich-{mode}.{family}"))).unwrap();
            let (is_whole, mut table, mut text) = (rng.bool(), "", String::new());
            for line in capture.lines().filter(|line| is_whole || !line.starts_with('-') || !one_in(rng, 4)) {
                table = line.strip_prefix('*').unwrap_or(table);
                stack.loaded.push((table.into(), line.into()));
                text += &format!("{line}\n");
            }
            node.run(&[&format!("{}-restore", stack.program), "--noflush"], &text).success();
        }
        stacks.push(stack);
    }
    stacks
}

/// The tests and comment of a neighbour's rule.
fn conditions(rng: &mut Rng) -> String {
    let (test, comment) = (pick(rng, &TESTS), quoted(pick(rng, &COMMENTS)));
    match rng.u8(..5) {
        0 => format!("-m comment --comment {comment}"),
        1 => format!("-m conntrack --ctstate NEW -m comment --comment {comment}"),
        2 => format!("{test} -m comment --comment 'kubernetes service portals'"),
        3 => format!("{test} -m comment --comment {comment}"),
        _ => test.to_owned(),
    }
}

/// Commands that add neighbours to a stack. Only if `depend` do they need anything of kube-proxy's.
fn neighbours_in(rng: &mut Rng, stack: &Stack, depend: bool) -> String {
    let (mut commands, mut names) = (String::new(), CHAINS);
    rng.shuffle(&mut names);
    for name in names.map(quoted).iter().take(rng.usize(3..8)) {
        let (table, built_in) = BUILT_IN[pick(rng, &[0, 0, 1, 1, 1, 2])];
        let from = pick(rng, built_in);
        let mut add = |arguments: String| commands += &format!("{} -t {table} {arguments}\n", stack.program);
        // The kernel allows masquerading only after routing, and DNAT only before.
        let mut theirs = stack.chains(table);
        theirs.retain(|&to| to == "KUBE-MARK-MASQ" || (to == "KUBE-POSTROUTING") == (from == "POSTROUTING"));
        let set = if stack.program.starts_with("ip6") { "KUBE-6-CLUSTER-IP" } else { "KUBE-CLUSTER-IP" };
        let rule = |rng: &mut Rng| {
            let action = match rng.u8(..if depend { 7 } else { 2 }) {
                0 => String::new(),
                2 => format!("-m set --match-set {set} dst,dst"),
                3 if table == "filter" => "-j DROP".to_owned(),
                4.. if !theirs.is_empty() => {
                    // The usual targets come first, and the many chains of Services last.
                    theirs
                        .iter()
                        .min_by_key(|name| rng.usize(..name.len().pow(4)))
                        .map_or_else(String::new, |to| format!("{} {to}", pick(rng, &["-j", "-j", "-g"])))
                }
                _ => "-j ACCEPT".to_owned(),
            };
            format!("{} {action}", conditions(rng))
        };
        add(format!("-N {name}"));
        add(format!("-A {name} {}", rule(rng)));
        if rng.bool() {
            add(format!("-I {from} {} -j {name}", stack.position(rng, table, from)));
        }
        let direct = rule(rng);
        for _ in 0..rng.u8(1..=2) {
            add(format!("-I {from} {} {direct}", stack.position(rng, table, from)));
        }
    }
    commands
}

fn neighbours(rng: &mut Rng, stacks: &[Stack], depend: bool) -> String {
    let mut script: String = stacks.iter().map(|stack| neighbours_in(rng, stack, depend)).collect();
    let (set, table) =
        (pick(rng, &["KUBE-CLUSTER-IP2", "KUBE-6-", "kube-loop-back"]), pick(rng, &NATIVE_TABLES));
    script += &format!(
        "ipset create {set} hash:ip; ipset add {set} 10.96.0.11; nfacct add ct_state_invalid_dropped
         nft 'table {table} {{ chain KUBE-SERVICES {{ tcp dport {} counter; }}; chain services {{ \
              type filter hook output priority {}; meta l4proto vmap {{ tcp : jump KUBE-SERVICES }}; }}; }}'\n",
        rng.u16(1..),
        rng.i16(-150..150)
    );
    if depend && rng.bool() {
        script += "ipset create site list:set; ipset add site KUBE-LOOP-BACK\n";
    }
    script
}

#[test]
#[ignore = "needs root"]
fn cleanup_spares_every_neighbour_and_restore_undoes_it() {
    for mut rng in cases(5) {
        let node = Sandbox::new();
        let stacks = load_kube_proxys(&mut rng, &node);
        let own = rules(&node).filter(is_kube_proxys);
        let own: HashSet<&str> = own.lines().iter().map(String::as_str).collect();
        let depend = !one_in(&mut rng, 3);
        let script = neighbours(&mut rng, &stacks, depend);
        node.sh(&script);
        let before = rules(&node);

        let all = "iptables,ipvs,nftables";
        let modes = pick(&mut rng, &[all, all, "iptables,ipvs", "iptables", "ipvs", "ipvs,nftables"]);
        println!("{script}cleanup --mode {modes}");
        let cleanup = || node.proxyshift(&format!("cleanup --mode {modes} --apply -o json"));
        let output = cleanup();
        let report = output.json();
        let kept = report["keep"].as_array().unwrap_or_else(|| panic!("{output}"));
        assert!(depend || kept.is_empty() || !modes.starts_with("iptables,ipvs"), "{kept:#?}");
        output.exits(i32::from(!kept.is_empty()));

        // Nothing is new or has moved, and only lines of the chosen modes may be missing.
        let after = rules(&node);
        let left: HashSet<&str> = after.lines().iter().map(String::as_str).collect();
        let is_chosen = |line: &str| {
            own.contains(line)
                && match line.split(' ').next() {
                    Some("nft") => modes.contains("nftables"),
                    Some("ipset") => modes.contains("ipvs"),
                    Some("nfacct") => modes.contains("iptables"),
                    _ => true,
                }
        };
        after.assert_same(&before.filter(|line| !is_chosen(line) || left.contains(line)));
        // iptables and ipvs modes share chains, so only with both named is it plain what must go.
        if modes.starts_with("iptables,ipvs") {
            let names = || kept.iter().filter_map(|kept| kept["name"].as_str().or(kept["target"].as_str()));
            let unexplained =
                after.filter(|line| is_chosen(line) && !names().any(|name| line.contains(name)));
            assert!(unexplained.is_empty(), "{unexplained}");
        }

        let again = cleanup().json();
        assert!(again["remove"] == serde_json::json!([]) && again["backup"].is_null(), "{again:#}");
        rules(&node).assert_same(&after);

        if let Some(backup) = report["backup"].as_str() {
            node.proxyshift(&format!("restore {backup}")).success();
        }
        rules(&node).assert_same(&before);
    }
}

#[test]
#[ignore = "needs root"]
fn a_quote_in_a_neighbours_name_never_costs_the_backup_a_rule() {
    let sandbox = Sandbox::new();
    let node = sandbox.backend(Backend::Legacy);
    node.load(Capture::IpvsRules);
    // iptables-save does not escape names, so this looks like the start of a comment.
    node.sh(r#"iptables -N 'A"B'; iptables -A 'A"B' -j ACCEPT"#);
    let before = rules(&node);
    node.proxyshift("cleanup --mode ipvs --apply").success();
    node.proxyshift("restore").success();
    rules(&node).assert_same(&before);
}
