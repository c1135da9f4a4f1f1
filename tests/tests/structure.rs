//! What docs/architecture.md says of the code's shape.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
};

type Graph = BTreeMap<String, BTreeSet<String>>;

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..")
}

fn entries(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(directory).into_iter().flatten().map(|entry| entry.unwrap().path())
}

fn name(path: &Path) -> String {
    path.file_stem().unwrap().to_string_lossy().into_owned()
}

fn crates() -> impl Iterator<Item = PathBuf> {
    entries(&root().join("crates")).chain([root().join("agent")])
}

fn dependencies(package: &Path) -> BTreeSet<String> {
    let manifest = fs::read_to_string(package.join("Cargo.toml")).unwrap();
    let section = manifest.split("\n[").find(|section| section.starts_with("dependencies]")).unwrap();
    section.lines().skip(1).filter_map(|line| line.split(['.', ' ']).next()).map(str::to_owned).collect()
}

fn reached(graph: &Graph, from: &str) -> BTreeSet<String> {
    let (mut seen, mut ahead) = (BTreeSet::new(), vec![from]);
    while let Some(next) = ahead.pop() {
        ahead.extend(
            graph.get(next).into_iter().flatten().filter(|to| seen.insert((*to).clone())).map(String::as_str),
        );
    }
    seen
}

#[test]
fn the_diagram_of_crates_is_true() {
    let page = fs::read_to_string(root().join("docs/architecture.md")).unwrap();
    let arrows = page.split("flowchart TD").nth(1).unwrap().split("```").next().unwrap().lines();
    let arrows = arrows.filter_map(|line| line.trim().split_once(" --> "));
    let drawn: Graph =
        arrows.map(|(from, to)| (from.into(), to.split(" & ").map(Into::into).collect())).collect();
    let own = |package: &Path| {
        let all = dependencies(package).into_iter();
        all.filter_map(|one| Some(one.strip_prefix("proxyshift-")?.to_owned()))
            .filter(|one| one != "model")
            .collect()
    };
    let real: Graph = crates().map(|package| (name(&package), own(&package))).collect();
    real.keys()
        .for_each(|package| assert_eq!(reached(&drawn, package), reached(&real, package), "{package}"));
}

#[test]
fn pure_crates_use_only_data_libraries_and_no_clock() {
    let allowed = ["", "humantime", "ipnet", "jiff", "proxyshift-model", "serde", "serde_json", "thiserror"];
    for package in ["handover", "rollout"].map(|name| root().join("crates").join(name)) {
        assert_eq!(dependencies(&package).iter().find(|one| !allowed.contains(&one.as_str())), None);
        let code = code(&package.join("src"));
        for word in ["::now()", "Instant,", "Instant}", "thread", "fs::", "process::", "env::", "io::"] {
            assert!(
                !code.replace("Span::Instant", "").replace("    Instant,", "").contains(word),
                "{} has {word}",
                package.display()
            );
        }
    }
}

/// Without comments and tests.
fn code(path: &Path) -> String {
    if path.is_dir() {
        return entries(path).map(|path| code(&path)).collect();
    }
    let text = fs::read_to_string(path).ok().filter(|_| !name(path).ends_with("tests")).unwrap_or_default();
    let lines = text.split("#[cfg(test)]\nmod tests {").next().unwrap().lines();
    lines.filter(|line| !line.trim_start().starts_with("//")).flat_map(|line| [line, "\n"]).collect()
}

/// What the `use` declarations that begin with `prefix` name next, such as `a` and `D` of `crate::{a::{B, C}, D}`.
fn imported(code: &str, prefix: &str) -> BTreeSet<String> {
    let mut names = BTreeSet::new();
    for declaration in
        code.split(&format!("use {prefix}::")).skip(1).filter_map(|rest| rest.split(';').next())
    {
        let (top, mut depth, mut is_first) = (usize::from(declaration.starts_with('{')), 0, true);
        for piece in declaration.split_inclusive(['{', '}', ',']) {
            names.extend(
                piece
                    .trim()
                    .split([':', '{', '}', ',', ' '])
                    .next()
                    .filter(|_| depth == top && is_first)
                    .map(Into::into),
            );
            depth = depth + usize::from(piece.ends_with('{')) - usize::from(piece.ends_with('}'));
            is_first = !piece.ends_with('}');
        }
    }
    names
}

fn circles(directory: &Path, is_root: bool, found: &mut Vec<String>) {
    let is_head = |path: &PathBuf| ["lib", "main", "mod"].contains(&&*name(path));
    let (heads, modules): (Vec<_>, Vec<_>) = entries(directory).partition(is_head);
    let head: String = heads.iter().chain([&directory.with_extension("rs")]).map(|path| code(path)).collect();
    let offered = |module: &str| {
        [imported(&head, module), imported(&head, &format!("self::{module}")), [module.into()].into()]
    };
    let mut graph = Graph::new();
    for module in &modules {
        let own = if is_root || module.is_file() { code(module) } else { code(&module.join("mod.rs")) };
        let names = imported(&own, if is_root { "crate" } else { "super" });
        let is_used = |other: &String| {
            *other != name(module) && offered(other).iter().any(|all| !all.is_disjoint(&names))
        };
        graph
            .entry(name(module))
            .or_default()
            .extend(modules.iter().map(|other| name(other)).filter(is_used));
        if module.is_dir() {
            circles(module, false, found);
        }
    }
    for (module, used) in &graph {
        let mutual = used.iter().filter(|other| *other > module && graph[*other].contains(module));
        found.extend(mutual.map(|other| format!("{module} and {other} in {}", directory.display())));
    }
}

#[test]
fn no_two_modules_import_each_other() {
    assert_eq!(
        imported("use crate::{a::{B, C}, D};\nuse crate::e::F;", "crate"),
        ["D", "a", "e"].map(String::from).into()
    );
    let mut found = Vec::new();
    crates().for_each(|package| circles(&package.join("src"), true, &mut found));
    assert!(found.is_empty(), "{found:#?}");
}
