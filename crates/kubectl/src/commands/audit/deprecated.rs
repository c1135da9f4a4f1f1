//! Deprecated APIs that clients still request, by the API server's own metric.

use std::collections::BTreeSet;

use proxyshift_cluster::{Error, Rest};
use proxyshift_model::counted;

use super::check::{Conclusion, State};

const METRIC: &str = "apiserver_requested_deprecated_apis{";

pub async fn check(api: &Rest) -> Result<Conclusion, Error> {
    Ok(judge(&api.text("read the API server's metrics", "/metrics").await?))
}

fn judge(metrics: &str) -> Conclusion {
    // The metric is absent until its first use, so another has to show that this is the right page.
    if !metrics.lines().any(|line| line.starts_with("apiserver_request_total{")) {
        return Conclusion::new(State::CouldNotLook, "/metrics does not hold an API server's metrics");
    }
    let (mut going, mut staying) = (BTreeSet::new(), BTreeSet::new());
    for (labels, _) in metrics.lines().filter_map(|line| line.strip_prefix(METRIC)?.rsplit_once('}')) {
        let label = |name: &str| {
            let mut pairs = labels.split(',').filter_map(|pair| pair.split_once('='));
            pairs.find(|(key, _)| *key == name).map_or("", |(_, value)| value.trim_matches('"'))
        };
        let api = format!("{}/{} {}", label("group"), label("version"), label("resource"));
        let api = api.trim_start_matches('/');
        match label("removed_release") {
            "" => staying.insert(api.to_owned()),
            release => going.insert(format!("{api} (gone in {release})")),
        };
    }
    let since = "requested since this API server started";
    // The control plane itself asks for some that will stay, such as v1 Endpoints.
    let answer = match going.len() {
        0 => Conclusion::new(State::Ok, format!("none with a removal date {since}")),
        count => Conclusion::new(
            State::Attention,
            format!("{} with a removal date {since}", counted(count, "API")),
        )
        .advice("The audit log names the clients. pluto finds the manifests and Helm releases to rewrite."),
    };
    answer.group("removal-planned", "To be removed", going).group(
        "no-removal-planned",
        "No removal is planned",
        staying,
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_planned_removal_needs_attention() {
        let page =
            |labels: &str| format!("apiserver_request_total{{code=\"200\"}} 9\n{METRIC}{labels}}} 1\n");
        for (metrics, status, outline) in [
            ("<html>".to_owned(), State::CouldNotLook, ""),
            ("apiserver_request_total{code=\"200\"} 9".to_owned(), State::Ok, ""),
            (
                page(r#"group="",removed_release="",resource="endpoints",subresource="",version="v1""#),
                State::Ok,
                "no-removal-planned: v1 endpoints",
            ),
            (
                page(
                    r#"group="a.io",removed_release="1.37",subresource="status",resource="bs",version="v1beta1""#,
                ),
                State::Attention,
                "removal-planned: a.io/v1beta1 bs (gone in 1.37)",
            ),
        ] {
            let answer = judge(&metrics);
            assert_eq!((answer.status, &*answer.outline()), (status, outline));
        }
    }
}
