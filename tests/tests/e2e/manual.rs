//! The manual's reference is what the code says, and its first commands work as they are written.

use std::{env, fs, path::PathBuf, process::Command};

use proxyshift_lab::{Cluster, Traffic};
use serde_json::Value;

use crate::chart::{objects, run};

fn path(name: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("..").join(name)
}

fn read(name: &str) -> String {
    fs::read_to_string(path(name)).unwrap()
}

fn commands(program: &str, title: &str) -> String {
    let binary = env::current_exe().unwrap().parent().unwrap().with_file_name(program);
    let help = |words: &[&str]| {
        run(Command::new(&binary).env_clear().env("COLUMNS", "110").args(words).arg("-h")).success().stdout
    };
    let all = help(&[]);
    let listed = all.split("Commands:\n").nth(1).unwrap().lines().take_while(|line| !line.is_empty());
    let names =
        listed.filter(|line| !line.starts_with("   ")).filter_map(|line| line.split_whitespace().next());
    let section = |name: &str| {
        let text = help(&[name]);
        let own =
            Vec::from_iter(text.trim().split("\n\n").filter(|part| !part.starts_with("Global options")));
        format!("\n### {title} {name}\n\n```text\n{}\n```\n", own.join("\n\n"))
    };
    format!(
        "## {title}\n\n```text\n{all}```\n{}",
        String::from_iter(names.filter(|name| *name != "help").map(section))
    )
}

/// The comment above a key describes it, and all that is below it.
fn values() -> String {
    let (text, mut table) =
        (read("deploy/chart/values.yaml"), "| Value | Default | |\n|---|---|---|\n".to_owned());
    let (all, mut comment, mut group, mut deepest) = (&objects(&text)[0], Vec::new(), "", 0);
    for line in text.lines().filter(|line| !line.is_empty()) {
        let (words, depth) = (line.trim_start(), line.len() - line.trim_start().len());
        if let Some(words) = words.strip_prefix("# ") {
            comment.push(words);
        } else if depth == 0 && comment.is_empty() && line.ends_with(':') {
            (group, deepest) = (line.trim_end_matches(':'), 2);
        } else if depth <= deepest {
            assert!(!comment.is_empty(), "values.yaml does not describe {words}");
            let key = words.split(':').next().unwrap();
            let (name, value) = if depth == 0 {
                (key.to_owned(), &all[key])
            } else {
                (format!("{group}.{key}"), &all[group][key])
            };
            let default = Some(format!("`{value}`")).filter(|text| text.len() < 60).unwrap_or_default();
            table += &format!("| `{name}` | {default} | {} |\n", std::mem::take(&mut comment).join(" "));
            deepest = depth;
        }
    }
    table
}

fn fields(prefix: &str, schema: &Value) -> String {
    let row = |(name, field): (&String, &Value)| {
        let (name, about) = (format!("{prefix}{name}"), field["description"].as_str());
        let kind = field["type"].as_str().unwrap_or("integer or string");
        let below = match kind {
            "array" => fields(&format!("{name}[]."), &field["items"]),
            _ if field["x-kubernetes-map-type"] == "atomic" => String::new(),
            _ => fields(&format!("{name}."), field),
        };
        format!(
            "| `{name}` | {kind} | {} |\n{below}",
            about.unwrap_or_else(|| panic!("{name} is not described"))
        )
    };
    schema["properties"].as_object().into_iter().flatten().map(row).collect()
}

#[test]
#[ignore = "needs both programs: cargo lab test"]
fn the_reference_is_what_the_code_says() {
    let manifest = objects(&read("deploy/proxyshift.yaml"));
    let definition = manifest.iter().find(|object| object["kind"] == "CustomResourceDefinition").unwrap();
    let spec = definition.pointer("/spec/versions/0/schema/openAPIV3Schema/properties/spec").unwrap();
    for (page, generated) in [
        (
            "commands",
            commands("kubectl-proxyshift", "kubectl proxyshift")
                + "\n"
                + &commands("proxyshift", "proxyshift"),
        ),
        ("chart", values()),
        ("proxyrollout", format!("| Field | Type | |\n|---|---|---|\n{}", fields("", spec))),
    ] {
        let (name, marks) =
            (format!("docs/reference/{page}.md"), ["<!-- Generated. -->\n", "<!-- End. -->\n"]);
        let old = read(&name);
        let (before, after) = (old.split_once(marks[0]).unwrap().0, old.split_once(marks[1]).unwrap().1);
        let new = [before, marks[0], "\n", &generated, "\n", marks[1], after].concat();
        if env::var_os("UPDATE_MANUAL").is_some() {
            fs::write(path(&name), &new).unwrap();
        }
        assert!(read(&name) == new, "{name} is out of date: run `just manual`");
    }
}

/// The lab has built the programs and loaded the image, says yes to each question, and soaks for a second.
const OPERATOR: &str = r#"
    IMAGE=proxyshift; ln -sfn "$REPO/deploy" deploy
    cargo() { :; }
    docker() { :; }
    kubectl() { if [ "$2" = rollout ]; then set -- "$@" --soak 1s; fi; echo y | command kubectl "$@"; }
"#;

fn follow(cluster: &Cluster, markdown: &str) {
    let blocks = markdown.split("```sh\n").skip(1).map(|rest| rest.split("```").next().unwrap());
    for line in blocks.flat_map(str::lines) {
        let output = cluster.try_sh(&format!("{OPERATOR}{line}")).success();
        println!("$ {line}\n{}{}", output.stderr, output.stdout);
    }
}

#[test]
#[ignore = "needs root: cargo lab test"]
fn the_readme_and_the_first_move_work_as_written() {
    let cluster = Cluster::new();
    let workload = cluster.workload();
    let modes =
        || cluster.sh(r"kubectl get nodes -o 'jsonpath={.items[*].metadata.labels.proxyshift\.dev/mode}'");
    follow(&cluster, read("README.md").split_once("## Try it").unwrap().0);
    assert_eq!(modes(), "nftables iptables");
    cluster.kubectl("proxyshift rollback -l pool=canary --yes").success();
    cluster
        .node("n2")
        .sh("iptables -P FORWARD DROP; iptables -A FORWARD -s 10.244.0.0/16,10.200.0.11 -j ACCEPT");
    let blocked =
        cluster.kubectl("proxyshift check").exits(1).says("block forward-policy on n2").says("-j ACCEPT");
    cluster
        .node("n2")
        .sh(&Vec::from_iter(blocked.stdout.lines().filter(|line| line.starts_with("ip"))).join("\n"));
    follow(&cluster, &read("docs/guides/first-move.md"));
    assert!(cluster.sh("cat change.html").contains("Passed: 2 of 2 nodes in nftables mode"));
    assert_eq!(modes().trim(), "", "uninstall has left its labels");
    for (node, client) in Cluster::NODES.into_iter().zip(workload.clients) {
        assert_eq!(cluster.node(node).sh("curl -s 127.0.0.1:10249/proxyMode"), "nftables");
        let report = client.traffic(Traffic::probe()).stop();
        assert!(report.established > 0 && report.new_failed == 0, "{report:#?}");
    }
}
