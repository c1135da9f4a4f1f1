//! `cargo lab`.

use std::{
    env,
    process::{Command, ExitCode},
};

use anyhow::{Context, Result, ensure};
use clap::{Parser, Subcommand};
use proxyshift_lab::{Role, provision};

/// Runs proxyshift against real kube-proxy, a real API server and real kernels, in namespaces of its own.
/// Needs root, and installs what is missing. See docs/lab.md.
#[derive(Parser)]
#[command(bin_name = "cargo lab")]
struct Cli {
    #[command(subcommand)]
    task: Task,
}

#[derive(Subcommand)]
enum Task {
    /// Run every test of the workspace, those that need root included
    Test {
        /// Run only the tests whose names hold this
        filter: Option<String>,
        /// Build and run only the end-to-end tests
        #[arg(long)]
        e2e: bool,
        /// Also the soaks: more seeds, more crashes, and a minute of each fuzzer
        #[arg(long)]
        long: bool,
        /// Options for the test binaries, such as --nocapture
        #[arg(last = true)]
        options: Vec<String>,
    },
    /// Show proxyshift at work on a real node, checking each claim
    Demo,
    /// Measure a release build beside the stock tools
    Bench(proxyshift_lab::Bench),
    /// Install what the tests need, and run nothing
    Setup {
        /// Also the older releases of kube-proxy, which are otherwise installed on first use
        #[arg(long)]
        older: bool,
    },
    #[command(flatten)]
    Role(Role),
}

fn main() -> ExitCode {
    let outcome = match Cli::parse().task {
        Task::Test { filter, e2e, long, options } => test(filter, e2e, long, &options),
        Task::Bench(bench) => self::bench(&bench),
        Task::Demo => demo(),
        Task::Setup { older } => setup(older),
        Task::Role(role) => role.run(),
    };
    if let Err(error) = &outcome {
        eprintln!("error: {error:#}");
    }
    ExitCode::from(u8::from(outcome.is_err()))
}

fn setup(older: bool) -> Result<()> {
    provision::node_tools()?;
    provision::cluster()?;
    provision::prometheus()?;
    provision::browser()?;
    if !provision::host_has_ipvs() {
        provision::vm()?;
    }
    if older {
        provision::OLDER_RELEASES.iter().try_for_each(|release| provision::kube_proxy(release).map(drop))?;
    }
    Ok(())
}

fn test(filter: Option<String>, e2e: bool, long: bool, options: &[String]) -> Result<()> {
    setup(false)?;
    let (build, run): (&[&str], &[&str]) =
        if e2e { (&["--test=e2e"], &["--test=e2e"]) } else { (&["--tests"], &[]) };
    finish(cargo("build").arg("--bins").args(build))?;
    finish(
        cargo("test")
            .envs(long.then_some((proxyshift_lab::LONG, "1")))
            .arg("--no-fail-fast")
            .args(run)
            .args(["--", "--include-ignored"])
            .args(if long { &[][..] } else { &["--skip", "::long_"] })
            .args(&filter)
            .args(options),
    )?;
    if long && !e2e && filter.is_none() {
        finish(Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../fuzz/run")).arg("60"))?;
    }
    Ok(())
}

fn demo() -> Result<()> {
    provision::node_tools()?;
    provision::kubernetes()?;
    finish(cargo("build").arg("--bins"))?;
    proxyshift_lab::demo();
    Ok(())
}

/// Builds the release binary, and starts again with the lab pointed at it.
fn bench(bench: &proxyshift_lab::Bench) -> Result<()> {
    if env::var_os("PROXYSHIFT_BIN").is_some() {
        setup(false)?;
        bench.run();
        return Ok(());
    }
    finish(cargo("build").args(["--release", "--bin=proxyshift", "--bin=kubectl-proxyshift"]))?;
    let lab = env::current_exe()?;
    let release = lab.with_file_name("../release/proxyshift").canonicalize()?;
    finish(Command::new(lab).args(env::args_os().skip(1)).env("PROXYSHIFT_BIN", release))
}

/// Always for the whole workspace: another choice of packages would build the dependencies again, with
/// other features.
fn cargo(subcommand: &str) -> Command {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    // `cargo run` describes this package in the environment, and build scripts rerun when that changes.
    for (name, _) in env::vars_os() {
        if ["CARGO_PKG_", "CARGO_MANIFEST_"].iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            command.env_remove(name);
        }
    }
    command.args([subcommand, "--workspace"]);
    command
}

fn finish(command: &mut Command) -> Result<()> {
    let status =
        command.status().with_context(|| format!("cannot start {}", command.get_program().display()))?;
    ensure!(status.success(), "{} failed ({status})", command.get_program().display());
    Ok(())
}
