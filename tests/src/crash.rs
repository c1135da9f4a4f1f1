//! `kill -9` at the points that the binary itself lists.

use crate::{Host, Output};

impl Host {
    /// Runs `proxyshift ARGS` to its end, and gives the moment before each change that it made.
    #[track_caller]
    pub fn crash_points(&self, args: &str) -> Vec<String> {
        let Output { stdout, stderr, .. } = self.env("PROXYSHIFT_KILL_AT", "").proxyshift(args);
        let points = Vec::from_iter(stderr.lines().filter_map(|line| line.strip_prefix("crash point: ")));
        assert!(!points.is_empty(), "`{args}` changed nothing, or is a release build:\n{stdout}{stderr}");
        points.into_iter().map(str::to_owned).collect()
    }

    /// False if this run did not come by that point, and succeeded.
    #[track_caller]
    #[must_use]
    pub fn kill_at(&self, point: &str, args: &str) -> bool {
        println!("kill `{args}` before: {point}");
        let output = self.env("PROXYSHIFT_KILL_AT", point).proxyshift(args);
        let is_killed = output.code == 137;
        if !is_killed {
            output.success();
        }
        is_killed
    }
}
