use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use proxyshift_kube_proxy::ProcessView;

use super::{FailoverAddress, address};
use crate::facts::host::{Read, files, glob, processes::Process, units::Unit};

const USUAL_FILES: [&str; 2] =
    ["/etc/keepalived/keepalived.conf", "/usr/local/etc/keepalived/keepalived.conf"];
const INCLUDES: [&str; 6] = ["include", "includer", "includem", "includew", "includeb", "includea"];

pub(super) fn addresses(
    host: &ProcessView,
    running: impl Iterator<Item = Process>,
) -> Read<Vec<FailoverAddress>> {
    let (mut found, mut running) = (Vec::new(), running.peekable());
    // Red Hat's package comes with a sample, whose addresses never arrive.
    if running.peek().is_none() && Unit::read(host, "keepalived.service")?.is_none_or(|unit| unit.is_wanted) {
        return Config::read(host, &USUAL_FILES);
    }
    for process in running {
        let paths = named_file(&process.arguments).map_or(USUAL_FILES.into(), |path| vec![path]);
        // One in a container may have a file that the host lacks.
        let is_on_host = paths.iter().any(|path| files::is_file(host, Path::new(path)));
        let own = ProcessView::of_root(&process.root).ok().filter(|_| !is_on_host);
        found.extend(Config::read(own.as_ref().unwrap_or(host), &paths)?);
    }
    Ok(found)
}

fn named_file(arguments: &[String]) -> Option<&str> {
    arguments.iter().enumerate().rev().find_map(|(index, word)| {
        let attached = match word.strip_prefix("--use-file") {
            Some(rest) => rest.trim_start_matches('='),
            // Switches may stand before it in one word, as in `-nlf`.
            None => word
                .strip_prefix('-')?
                .trim_start_matches(|c| "PCBlDnRdXVIGax".contains(c))
                .strip_prefix('f')?,
        };
        if attached.is_empty() { arguments.get(index + 1).map(String::as_str) } else { Some(attached) }
    })
}

/// An included file goes on where the `include` stood, also inside a block.
#[derive(Default)]
struct Config {
    found: Vec<FailoverAddress>,
    files: usize,
    variables: BTreeMap<String, String>,
    /// The keyword of each open block.
    blocks: Vec<String>,
    /// That of the last statement, whose `{` may be on the next line.
    keyword: String,
    /// The open instance's `interface`, which may follow its addresses.
    link: Option<String>,
    in_instance: Vec<FailoverAddress>,
}

impl Config {
    fn read(root: &ProcessView, paths: &[&str]) -> Read<Vec<FailoverAddress>> {
        let mut config = Config::default();
        for path in paths {
            config.file(root, &Path::new("/").join(path))?;
        }
        config.end_instance();
        Ok(config.found)
    }

    fn file(&mut self, root: &ProcessView, path: &Path) -> Read<()> {
        self.files += 1;
        if self.files > glob::MOST_FILES {
            return Err(glob::too_many(path));
        }
        for line in files::text(root, path)?.unwrap_or_default().lines() {
            for piece in code(line).split_inclusive(['{', '}']) {
                let statement = piece.trim_end_matches(['{', '}']);
                if let Some(pattern) = self.statement(statement, path) {
                    glob::expand(root, &pattern)?.iter().try_for_each(|path| self.file(root, path))?;
                }
                if piece.ends_with('{') {
                    self.blocks.push(std::mem::take(&mut self.keyword));
                } else if piece.ends_with('}') && self.blocks.pop().is_some() && self.blocks.is_empty() {
                    self.end_instance();
                }
            }
        }
        Ok(())
    }

    /// Returns what it includes.
    fn statement(&mut self, text: &str, file: &Path) -> Option<PathBuf> {
        if let Some((name, value)) = text.trim().strip_prefix('$').and_then(|rest| rest.split_once('=')) {
            self.variables.insert(name.trim().to_owned(), value.trim().to_owned());
            return None;
        }
        // `@name` keeps a line for one machine, which may be this one.
        let words = text.split_whitespace().skip_while(|word| word.starts_with('@'));
        let words: Vec<&str> = words.flat_map(|word| self.value(word).split_whitespace()).collect();
        let (&keyword, rest) = words.split_first()?;
        if INCLUDES.contains(&keyword) {
            return Some(file.parent()?.join(rest.join(" ")));
        }
        let (mut link, mut listed) = (None, Vec::<FailoverAddress>::new());
        match self.blocks.last().map(String::as_str) {
            Some("vrrp_instance") => {
                link = words.windows(2).find(|pair| pair[0] == "interface").map(|pair| pair[1])
            }
            Some("virtual_ipaddress" | "virtual_ipaddress_excluded") => {
                for (before, word) in [""].iter().chain(&words).zip(&words) {
                    match (*before, listed.last_mut()) {
                        ("dev", Some(last)) => last.link = Some((*word).to_owned()),
                        ("brd" | "broadcast" | "peer", _) => {}
                        _ => listed.extend(address(word).map(|address| FailoverAddress {
                            address,
                            link: None,
                            file: file.into(),
                        })),
                    }
                }
            }
            _ => {}
        }
        // With a whole instance on one line, other settings come before the block's name.
        let opens = words.last().filter(|last| last.starts_with("virtual_ipaddress")).unwrap_or(&keyword);
        (self.keyword, self.link) = ((*opens).to_owned(), link.map(str::to_owned).or(self.link.clone()));
        self.in_instance.extend(listed);
        None
    }

    /// What a variable at the start of a word stands for; otherwise the word.
    fn value<'a>(&'a self, word: &'a str) -> &'a str {
        let name = word.strip_prefix('$').and_then(|rest| rest.split('/').next());
        name.and_then(|name| self.variables.get(name)).map_or(word, String::as_str)
    }

    fn end_instance(&mut self) {
        let link = self.link.take();
        let listed = self.in_instance.drain(..);
        self.found.extend(listed.map(|found| FailoverAddress { link: found.link.or(link.clone()), ..found }));
    }
}

/// A line without its comment and quotes, and with only the braces of blocks.
fn code(line: &str) -> String {
    let (mut code, mut quoted, mut in_name) = (String::new(), false, false);
    for c in line.chars() {
        match c {
            '"' => quoted = !quoted,
            '#' | '!' if !quoted && !code.ends_with('[') => break,
            '{' if code.ends_with('$') => in_name = true,
            '}' if in_name => in_name = false,
            '{' | '}' if quoted => {}
            _ => code.push(c),
        }
    }
    code
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::facts::host::tests::root_with;

    const MAIN: &str = "etc/keepalived/keepalived.conf";
    const ONE: &str = "vrrp_instance a { interface e virtual_ipaddress { 10.0.0.1 } }";

    fn found(files: &[(&str, &str)], command: &str) -> Read<String> {
        let (root, container) = (root_with(files), root_with(&[("inside", ONE)]));
        let arguments = command.split(' ').map(str::to_owned).collect();
        let running = (!command.is_empty()).then(|| Process { root: container.path().into(), arguments });
        let found = addresses(&ProcessView::of_root(root.path()).unwrap(), running.into_iter())?;
        let shown = found.iter().map(|it| format!("{} {}", it.address, it.link.as_deref().unwrap_or("-")));
        Ok(shown.collect::<Vec<_>>().join(", "))
    }

    #[test]
    fn addresses_are_found_however_the_file_is_laid_out() {
        for (text, expected) in [
            (ONE, "10.0.0.1 e"),
            (
                "\u{feff}vrrp_instance a\r\n{\r\nvirtual_ipaddress{\r\n10.0.0.1/24 brd 10.0.0.255 dev f label f:1\r\n\
                 ! 10.0.0.2\r\nfd00::1/64 # 10.0.0.3 }\r\n}\r\ninterface e\r\n}",
                "10.0.0.1 f, fd00::1 e",
            ),
            (
                &format!("{ONE}\nvrrp_instance b {{ virtual_ipaddress_excluded {{ 10.0.0.2 }} }}"),
                "10.0.0.1 e, 10.0.0.2 -",
            ),
            (
                "$V=10.0.0.1\nvrrp_instance a {\nnotify \"x } #\"\n@n1 interface e\nvirtual_ipaddress {\n${V}/24\n}\n}",
                "10.0.0.1 e",
            ),
            ("vrrp_instance a { unicast_peer { 10.0.0.1 } }\nvirtual_server 10.0.0.2 80 { }\n}}", ""),
            (
                "vrrp_instance a {\ninterface e\nvirtual_ipaddress {\ninclude d/*/[0-9].conf\n}\n}",
                "10.0.0.9 e",
            ),
        ] {
            let files = [
                (MAIN, text),
                ("etc/keepalived/d/x/1.conf", "10.0.0.9"),
                ("etc/keepalived/d/x/a.conf", "10.0.0.8"),
            ];
            assert_eq!(found(&files, "").unwrap(), expected, "{text}");
        }
        assert!(
            found(&[(MAIN, "include *.conf")], "").unwrap_err().to_string().contains("more than 200 files")
        );
    }

    #[test]
    fn the_file_is_the_one_that_keepalived_reads() {
        let other = ONE.replace(".1", ".2");
        let files = [(MAIN, ONE), ("other", &other), ("lib/systemd/system/keepalived.service", "")];
        for (command, expected) in [
            ("", ""),
            ("keepalived --dont-fork", "10.0.0.1 e"),
            ("keepalived -f /other", "10.0.0.2 e"),
            ("keepalived -nlf/other", "10.0.0.2 e"),
            ("keepalived --use-file=/other", "10.0.0.2 e"),
            ("keepalived --use-file /inside", "10.0.0.1 e"),
        ] {
            assert_eq!(found(&files, command).unwrap(), expected, "{command}");
        }
    }
}
