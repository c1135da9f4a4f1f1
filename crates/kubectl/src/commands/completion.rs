//! Completion for `kubectl-proxyshift` in a shell, and for `kubectl proxyshift` through kubectl.

use std::io::stdout;

use clap::{Arg, Command};
use clap_complete::Shell;

/// kubectl runs a program of this name with the words typed so far.
pub const KUBECTL_HOOK: &str = "kubectl_complete-proxyshift";

pub const EXAMPLES: &str = "\
For `kubectl proxyshift`, link the plugin under the name that kubectl's own completion looks for:
  ln -s \"$(command -v kubectl-proxyshift)\" /usr/local/bin/kubectl_complete-proxyshift

For `kubectl-proxyshift`:
  source <(kubectl proxyshift completion bash)";

#[derive(clap::Args, Debug)]
pub struct Args {
    #[arg(value_enum, ignore_case = true)]
    shell: Shell,
}

pub fn run(mut cli: Command, args: &Args) {
    clap_complete::generate(args.shell, &mut cli, "kubectl-proxyshift", &mut stdout());
}

/// The candidates for the last of `words`, in kubectl's format.
pub fn for_kubectl(mut cli: Command, words: &[String]) -> String {
    cli.build();
    let (typed, before) = words.split_last().map_or(("", words), |(last, before)| (last, before));
    let command = before.iter().find_map(|word| cli.find_subcommand(word)).unwrap_or(&cli);
    let is_named = |argument: &&Arg| {
        let names = argument.get_long().map(|name| format!("--{name}")).into_iter();
        argument.get_action().takes_values()
            && names
                .chain(argument.get_short().map(|name| format!("-{name}")))
                .any(|name| before.last() == Some(&name))
    };
    let candidates: Vec<String> = match command.get_arguments().find(is_named) {
        Some(argument) if argument.get_long() == Some("to") => {
            proxyshift_model::Mode::ALL.map(|mode| mode.to_string()).into()
        }
        Some(argument) => {
            argument.get_possible_values().iter().map(|value| value.get_name().to_owned()).collect()
        }
        None if typed.starts_with('-') => {
            command.get_arguments().filter_map(Arg::get_long).map(|name| format!("--{name}")).collect()
        }
        None => {
            let values = command
                .get_positionals()
                .flat_map(Arg::get_possible_values)
                .map(|value| value.get_name().to_owned());
            command.get_subcommands().map(|command| command.get_name().to_owned()).chain(values).collect()
        }
    };
    // The last line says: do not fall back on file names.
    candidates
        .into_iter()
        .filter(|word| word.starts_with(typed))
        .chain([":4".to_owned()])
        .map(|line| line + "\n")
        .collect()
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn commands_flags_and_values_complete() {
        for (line, expected) in [
            ("roll", "rollout rollback :4"),
            ("--context a rollout --dry", "--dry-run :4"),
            ("rollout --to ip", "iptables ipvs :4"),
            ("status -o y", "yaml :4"),
            ("status -l ", ":4"),
            ("explain forw", "forward-policy :4"),
        ] {
            let words = Vec::from_iter(line.split(' ').map(str::to_owned));
            assert_eq!(for_kubectl(crate::cli::Cli::command(), &words).replace('\n', " ").trim(), expected);
        }
    }
}
