//! Puts requests to agents, and shows how they go.

use std::{collections::BTreeMap, time::Duration};

use futures_util::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use proxyshift_cluster::{Error, Rest};
use proxyshift_fleet::{Fleet, NODES};
use proxyshift_model::{RequestStep, Status, keys};
use proxyshift_rollout::{Change, Node, Reply, Tracker, some_of};
use proxyshift_terminal::{BAD, Format, GOOD, PLAIN, progress};
use serde_json::{Value, json};

const TICK: Duration = Duration::from_millis(200);
const WRITES_AT_ONCE: usize = 16;

pub struct Requests {
    pub api: Rest,
    pub fleet: Fleet,
    pub tracker: Tracker,
    format: Format,
    /// Whether each node's steps and end are printed.
    pub tells: bool,
    /// How many nodes will be asked in all, where that is known.
    pub expected: usize,
    /// Whether a node that is busy is passed over, with no reply.
    pub yields: bool,
    /// Whether we restart an armed node's kube-proxy, so that the operator need not be told to.
    pub restarts: bool,
}

impl Requests {
    pub async fn new(api: &Rest, fleet: Fleet, format: Format) -> Requests {
        let api = api.user_name().await.map_or(api.clone(), |user| api.on_behalf_of(&user));
        Requests {
            api,
            fleet,
            tracker: Tracker::default(),
            format,
            tells: false,
            expected: 0,
            yields: false,
            restarts: false,
        }
    }

    /// `action` is a request without its id.
    pub async fn ask(&mut self, nodes: &[String], action: &str) -> Result<(), Error> {
        let request = format!("{action}@{:.3}", Timestamp::now());
        if self.yields {
            return self.ask_the_idle(nodes.to_vec(), &request).await;
        }
        let annotations = json!({ keys::REQUEST_ANNOTATION: request, keys::SOAK_ANNOTATION: null });
        patch_nodes(&self.api, nodes, &json!({ "metadata": { "annotations": annotations } })).await?;
        nodes.iter().for_each(|node| self.tracker.follow(node, &request, Timestamp::now()));
        Ok(())
    }

    /// Each write holds only if the Node is still as it was when it looked idle.
    async fn ask_the_idle(&mut self, mut left: Vec<String>, request: &str) -> Result<(), Error> {
        while !left.is_empty() {
            let idle =
                left.iter().filter_map(|name| self.fleet.nodes.get(name)).filter(|node| !node.is_busy());
            let write = async |node: &Node| {
                let annotations = json!({ keys::REQUEST_ANNOTATION: request });
                let patch =
                    json!({ "metadata": { "resourceVersion": node.version(), "annotations": annotations } });
                let path = format!("{NODES}/{}", node.name());
                (node.name().to_owned(), self.api.patch("update a Node", &path, &patch).await)
            };
            let written: Vec<_> =
                stream::iter(idle).map(write).buffer_unordered(WRITES_AT_ONCE).collect().await;
            left.clear();
            for (name, result) in written {
                match result {
                    Ok(_) => self.tracker.follow(&name, request, Timestamp::now()),
                    Err(Error::Refused { code: 404 | 409, .. }) => left.push(name),
                    Err(error) => return Err(error),
                }
            }
            self.fleet.follow(TICK).await?;
        }
        Ok(())
    }

    /// Asks, and gives every answer.
    pub async fn ask_all(
        &mut self,
        nodes: &[String],
        action: &str,
    ) -> Result<BTreeMap<String, Reply>, Error> {
        self.ask(nodes, action).await?;
        self.until(Tracker::is_idle).await?;
        Ok(std::mem::take(&mut self.tracker.replies))
    }

    pub async fn until(&mut self, is_met: impl Fn(&Tracker) -> bool) -> Result<(), Error> {
        while !is_met(&self.tracker) {
            self.catch_up().await?;
        }
        Ok(())
    }

    /// Takes in what has happened to the open requests.
    pub async fn catch_up(&mut self) -> Result<(), Error> {
        self.fleet.follow(TICK).await?;
        let mut unheard = Vec::new();
        for (name, change) in self.tracker.update(&self.fleet.nodes, Timestamp::now()) {
            let line = match change {
                Change::Progress { now, .. } if self.restarts && now.armed_until.is_some() => None,
                Change::Progress { before, now } => {
                    news(before.as_deref(), &now, !progress::has_bar()).map(|news| (PLAIN, news))
                }
                Change::Ended(reply) => Some((
                    if reply.is_success() { GOOD } else { BAD },
                    format!("{}. {}", reply.outcome(), reply.message),
                )),
                Change::Unheard => {
                    unheard.push(name);
                    continue;
                }
            };
            line.filter(|_| self.tells)
                .inspect(|(style, text)| self.format.say(*style, format!("{name}: {text}")));
        }
        self.show_progress();
        let withdrawn = json!({ "metadata": { "annotations": { keys::REQUEST_ANNOTATION: null } } });
        patch_nodes(&self.api, &unheard, &withdrawn).await
    }

    fn show_progress(&self) {
        let mut doing = BTreeMap::<_, Vec<_>>::new();
        for (name, status) in self.tracker.statuses() {
            doing
                .entry(status.map_or("Waiting for the agent".to_owned(), Status::activity))
                .or_default()
                .push(name);
        }
        if doing.is_empty() {
            return drop(progress::clear());
        }
        let (done, open) = (self.tracker.replies.len(), self.tracker.statuses().count());
        let all = self.expected.max(done + open);
        let parts = Vec::from_iter(doing.iter().map(|(what, names)| format!("{}: {what}", some_of(names))));
        progress::show(self.format, done, all, &format!("{}; {done} of {all} done", parts.join("; ")));
    }
}

/// An agent puts each new notice in front of its message.
fn news(before: Option<&Status>, now: &Status, with_steps: bool) -> Option<String> {
    let (step, message) = before.map_or((&RequestStep::Running, ""), |old| (&old.step, &old.message));
    match now.message.strip_suffix(message).unwrap_or(&now.message).trim() {
        "" => (now.step != *step && with_steps).then(|| now.activity()),
        notice => Some(notice.to_owned()),
    }
}

/// A Node that has gone needs no change.
pub async fn patch_nodes(api: &Rest, nodes: &[String], patch: &Value) -> Result<(), Error> {
    let write = |node: &String| {
        let path = format!("{NODES}/{node}");
        async move {
            match api.patch("update a Node", &path, patch).await {
                Ok(_) | Err(Error::Refused { code: 404, .. }) => Ok(()),
                Err(error) => Err(error),
            }
        }
    };
    stream::iter(nodes).map(write).buffer_unordered(WRITES_AT_ONCE).try_collect().await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_is_new_is_shown() {
        let at = |step: &str, message: &str| Status {
            step: serde_json::from_value(json!(step)).unwrap(),
            message: message.into(),
            ..Status::begin("migrate", Timestamp::UNIX_EPOCH)
        };
        for (before, now, shown) in [
            (None, at("running", ""), None),
            (None, at("serve", ""), Some("Starting the standby")),
            (Some(at("serve", "One.")), at("switch", "One."), Some("Restarting kube-proxy")),
            (Some(at("switch", "One.")), at("switch", "Two. One."), Some("Two.")),
            (Some(at("sync", "One.")), at("sync", "Turning back."), Some("Turning back.")),
        ] {
            assert_eq!(news(before.as_ref(), &now, true).as_deref(), shown);
        }
    }
}
