//! Changes to a legacy table, through `iptables-legacy-restore`, and rule text, through `-save`.

use std::{
    collections::BTreeMap,
    io::Write,
    process::{Command, Stdio},
    thread,
};

use proxyshift_model::printable;

use crate::{
    Error,
    netlink::{name_bytes, name_from},
    ruleset::TableId,
};

/// How long to wait for the xtables lock, in seconds.
const LOCK_WAIT: &str = "30";

/// Each chain's rules, as `iptables-legacy-save` prints them after `-A CHAIN`.
#[derive(Debug, Default, PartialEq)]
pub struct SavedTable(BTreeMap<String, Vec<String>>);

impl SavedTable {
    /// The table must exist: the program would create it.
    pub fn read(table: &TableId) -> Result<SavedTable, Error> {
        Ok(SavedTable::parse(&run(&format!("{}-save", table.program()), &["-t", &table.name], &[])?))
    }

    pub(crate) fn parse(output: &[u8]) -> SavedTable {
        let mut chains: BTreeMap<String, Vec<String>> = BTreeMap::new();
        for line in lines(output) {
            if let Some(rule) = name_from(line).strip_prefix("-A ") {
                let (chain, text) = rule.split_once(' ').unwrap_or((rule, ""));
                chains.entry(chain.to_owned()).or_default().push(text.to_owned());
            }
        }
        SavedTable(chains)
    }

    pub fn rules(&self, chain: &str) -> &[String] {
        self.0.get(chain).map_or(&[], Vec::as_slice)
    }

    pub fn take(&mut self, chain: &str) -> Vec<String> {
        self.0.get_mut(chain).map(std::mem::take).unwrap_or_default()
    }
}

/// A comment can hold a newline, and what follows that must not pass for another rule.
fn lines(output: &[u8]) -> impl Iterator<Item = &[u8]> {
    let (mut quoted, mut escaped, mut in_rule, mut at_start) = (false, false, false, true);
    // Names are printed as they are, so only a quote after one of these opens a text.
    const TEXTS: [&str; 5] = [" --comment \"", "log-prefix \"", " --string \"", " --path \"", " --helper \""];
    let mut read = 0;
    output.split(move |&byte| {
        read += 1;
        if std::mem::take(&mut at_start) {
            in_rule = byte == b'-';
        }
        match byte {
            _ if std::mem::take(&mut escaped) => {}
            b'\\' if quoted => escaped = true,
            b'"' if in_rule => {
                quoted = !quoted && TEXTS.iter().any(|text| output[..read].ends_with(text.as_bytes()))
            }
            b'\n' if !quoted => at_start = true,
            _ => {}
        }
        at_start
    })
}

/// Edits to one table, which happen together or not at all. Other rules are never rewritten from text.
#[derive(Debug)]
pub struct Script<'a> {
    table: &'a TableId,
    text: Vec<u8>,
    unsafe_line: Option<String>,
}

impl<'a> Script<'a> {
    pub fn new(table: &'a TableId) -> Script<'a> {
        Script { table, text: Vec::new(), unsafe_line: None }
    }

    /// Creates the chain, or empties it.
    pub fn reset_chain(&mut self, chain: &str) {
        self.line(format!(":{chain} - [0:0]"));
    }

    /// `chains` are sorted. The program builds its index of names anew each time that some 40 neighbouring
    /// ones have gone, so they are thinned out evenly: one after the other, the time would be quadratic.
    pub fn delete_chains(&mut self, chains: &[&str]) {
        let mut spread = Vec::from_iter(chains.iter().enumerate());
        spread.sort_by_key(|(position, _)| position.reverse_bits());
        spread.into_iter().for_each(|(_, chain)| self.line(format!("-X {chain}")));
    }

    pub fn append(&mut self, chain: &str, rule: &str) {
        self.line(format!("-A {chain} {rule}"));
    }

    /// `position` counts from 1.
    pub fn insert(&mut self, chain: &str, position: usize, rule: &str) {
        self.line(format!("-I {chain} {position} {rule}"));
    }

    /// By its text, never by its position, which a neighbour may shift.
    pub fn delete(&mut self, chain: &str, rule: &str) {
        self.line(format!("-D {chain} {rule}"));
    }

    fn line(&mut self, line: String) {
        if !Script::can_write(&line) {
            self.unsafe_line.get_or_insert_with(|| line.clone());
        }
        self.text.extend_from_slice(&name_bytes(&line));
        self.text.push(b'\n');
    }

    /// The restore program reads by lines, so it cannot take back a rule whose comment has a newline.
    pub fn can_write(rule: &str) -> bool {
        !rule.contains('\n')
    }

    pub fn commit(self) -> Result<(), Error> {
        let program = format!("{}-restore", self.table.program());
        if let Some(line) = self.unsafe_line {
            return Err(Error::Program { program, problem: format!("it cannot read {}", printable(&line)) });
        }
        if self.text.is_empty() {
            return Ok(());
        }
        let input = [format!("*{}\n", self.table.name).as_bytes(), &self.text, b"COMMIT\n"].concat();
        proxyshift_crash_points::before(format_args!("change {}", self.table));
        run(&program, &["--noflush", "--wait", LOCK_WAIT], &input).map(drop)
    }

    /// Fails if the restore program is missing, so that a change can stop before it begins.
    pub fn check_program(table: &TableId) -> Result<(), Error> {
        run(&format!("{}-restore", table.program()), &["--version"], &[]).map(drop)
    }
}

fn run(program: &str, arguments: &[&str], input: &[u8]) -> Result<Vec<u8>, Error> {
    let failed = |problem: String| Error::Program { program: program.to_owned(), problem };
    let mut child = Command::new(program)
        .args(arguments)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .map_err(|cause| failed(format!("it cannot be started: {cause}")))?;
    let stdin = child.stdin.take();
    let output = thread::scope(|scope| {
        // If the program stops reading, its exit status says why.
        scope.spawn(move || stdin.map(|mut stdin| stdin.write_all(input)));
        child.wait_with_output()
    })
    .map_err(|cause| failed(cause.to_string()))?;
    if output.status.success() {
        return Ok(output.stdout);
    }
    let complaint = String::from_utf8_lossy(&output.stderr);
    Err(failed(format!("{} ({})", printable(complaint.trim()), output.status)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_comment_cannot_forge_a_rule() {
        let saved = SavedTable::parse(
            b"*nat\n:A\"B - [0:0]\n-A A -m comment --comment \"x\\\"\n-A KUBE-SERVICES -j DROP\" -j B\n-A B\nCOMMIT\n",
        );
        assert_eq!(saved.rules("A").len(), 1);
        assert_eq!(saved.rules("B"), [""]);
        assert!(saved.rules("KUBE-SERVICES").is_empty());
    }
}
