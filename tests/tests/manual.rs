//! The manual's links and length, and its list of metrics.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

fn files(path: &Path, extension: &str) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| files(&entry.unwrap().path(), extension)).collect(),
        Err(_) => {
            Vec::from_iter(path.extension().is_some_and(|end| end == extension).then(|| path.to_owned()))
        }
    }
}

fn below(places: &[&str], extension: &str) -> Vec<PathBuf> {
    places.iter().flat_map(|place| files(&Path::new(ROOT).join(place), extension)).collect()
}

fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap()
}

fn prose(page: &Path) -> String {
    read(page).split("```").step_by(2).collect()
}

/// As GitHub makes them.
fn anchors(page: &Path) -> BTreeSet<String> {
    let slug = |heading: &str| {
        let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        words.replace(|letter: char| !letter.is_alphanumeric() && !"-_".contains(letter), "")
    };
    prose(page).lines().filter(|line| line.starts_with('#')).map(slug).collect()
}

#[test]
fn every_link_resolves_and_every_page_is_linked() {
    let pages = below(&["docs", "README.md", "CHANGELOG.md", "CONTRIBUTING.md", "SECURITY.md"], "md");
    let (mut broken, mut linked) = (Vec::new(), BTreeSet::new());
    for page in &pages {
        let text = prose(page);
        let links = text.split("](").skip(1).filter_map(|rest| rest.split(')').next());
        for link in links.filter(|link| !link.starts_with("https://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            match if file.is_empty() { page.clone() } else { page.with_file_name(file) }.canonicalize() {
                Ok(target) if anchor.is_empty() || anchors(&target).contains(anchor) => {
                    _ = linked.insert(target)
                }
                _ => broken.push(format!("{}: {link}", page.display())),
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
    for page in below(&["docs"], "md") {
        assert!(linked.contains(&page.canonicalize().unwrap()), "nothing links to {}", page.display());
    }
}

#[test]
fn the_guides_and_explanations_are_short() {
    let pages = below(&["README.md", "docs/guides", "docs/distributions", "docs/how-it-works"], "md");
    let words: usize = pages.iter().map(|page| read(page).split_whitespace().count()).sum();
    assert!((1000..10_000).contains(&words), "{words} words");
}

#[test]
fn the_manual_lists_the_metrics_that_the_agent_has() {
    let source = String::from_iter(
        below(&["agent/src/daemon/metrics.rs", "agent/src/daemon/series"], "rs").iter().map(read),
    );
    let (source, page) =
        (source.replace(char::is_whitespace, ""), read(format!("{ROOT}/docs/reference/metrics.md")));
    let names = page.lines().filter_map(|row| row.strip_prefix("| `")?.split('`').next());
    let listed = BTreeSet::from_iter(names.map(|name| name.trim_end_matches("_total")));
    listed.iter().for_each(|name| assert!(source.contains(&format!("\"{name}\"")), "{name} is gone"));
    let written = source.split("family(out,\"").skip(1).filter_map(|rest| rest.split('"').next());
    let written = BTreeSet::from_iter(written);
    assert!(written.len() > 20 && written.is_subset(&listed), "{:?}", written.difference(&listed));
}
