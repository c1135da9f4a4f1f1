//! Whether kube-proxy's DaemonSets are as a goal needs them.

use proxyshift_cluster::Split;
use proxyshift_model::Mode;
use proxyshift_rollout::{DaemonSets, Goal};

pub fn daemon_sets(split: &Split, to: Mode) -> DaemonSets {
    match (&split.stock, &split.second) {
        (None, _) => DaemonSets::None,
        (Some(stock), None) => DaemonSets::One { manager: stock.manager() },
        _ => DaemonSets::Split { fault: split.fault_towards(to), has_mode: split.running(to).is_some() },
    }
}

/// What to commit, if they are not.
pub fn unprepared(split: &Split, goal: &Goal) -> Option<String> {
    let Some(stock) = &split.stock else {
        return Some("No DaemonSet runs kube-proxy, so the agents need the chart's exec.".into());
    };
    let sets = || [stock].into_iter().chain(split.second.iter().map(|(_, second)| second));
    match goal {
        Goal::Move(to) => towards(split, *to),
        Goal::Back(left) => match sets().filter_map(|set| set.mode().ok()).find(|&mode| Some(mode) != *left) {
            Some(before) => towards(split, before),
            None => Some("No DaemonSet has the mode before: commit `kubectl proxyshift prepare --to MODE --print`.".into()),
        },
        Goal::Finalize(mode) => (split.finalizing() != Some(*mode)).then(|| {
            format!("DaemonSet kube-proxy cannot take the nodes in {mode} mode yet: commit `kubectl proxyshift finalize --print`.")
        }),
        Goal::Restart { image, .. } => sets().find_map(|set| match image {
            _ if !set.is_on_delete() => {
                Some(format!("DaemonSet {} restarts its pods by itself: give it updateStrategy OnDelete.", set.name()))
            }
            Some(image) if set.image() != image.trim() => {
                Some(format!("DaemonSet {} still has image {}.", set.name(), set.image()))
            }
            _ => None,
        }),
    }
}

fn towards(split: &Split, to: Mode) -> Option<String> {
    let why = match daemon_sets(split, to) {
        _ if split.finalizing().is_some() => {
            return Some("The split is being finalized: end that first.".into());
        }
        DaemonSets::Split { fault: None, has_mode: true } => return None,
        DaemonSets::One { manager: Some(manager) } => {
            return Some(format!(
                "{manager} restarts every kube-proxy at once: use `kubectl proxyshift rollout`."
            ));
        }
        DaemonSets::Split { fault: Some(fault), .. } => format!("The split is not whole, as {fault}"),
        _ => format!("No DaemonSet of a split runs {to} mode"),
    };
    Some(format!("{why}: commit `kubectl proxyshift prepare --to {to} --print`."))
}
