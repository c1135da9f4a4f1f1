//! Judges a move by the node's real traffic: whether what was answered still is.

use std::{collections::BTreeMap, fmt, ops, time::Duration};

use serde::Serialize;

use crate::{Client, DeclaredRoute, Frontend, Route, Signal, SignalVerdict, counted};

/// With fewer answers so far, nothing is known of a frontend.
const LEAST_ANSWERS: u64 = 3;
/// So many answers must have been due. One connection that nobody answers sends its SYN seven times in as many seconds.
const LEAST_DUE: f64 = 8.0;
const SHORTEST_FAULT: Duration = Duration::from_secs(3);
/// A doubt that nobody adds to for so long is dropped.
const LONGEST_SILENCE: Duration = Duration::from_secs(5);

/// TCP's SYNs and SYN-ACKs, or other protocols' packets in each direction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Count {
    pub asked: u64,
    pub answered: u64,
}

/// Since the counting began.
pub type Counts = BTreeMap<(Frontend, Client), Count>;

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Traffic {
    /// Until the new rules served, and since.
    pub before: Count,
    pub after: Count,
    /// How many were answered both before and after.
    pub frontends: usize,
    /// Those that were answered and no longer are, where their endpoints do not explain it.
    pub lost: Vec<String>,
    /// One goes unanswered, and it is too early to tell.
    #[serde(skip)]
    pub is_in_doubt: bool,
}

/// A frontend that has stopped answering one kind of client.
#[derive(Clone, Debug, PartialEq)]
pub struct Suspect {
    pub frontend: Frontend,
    pub client: Client,
    count: Count,
    /// When it last answered as usual.
    route: Option<Route>,
}

#[derive(Default)]
pub struct Witness {
    records: BTreeMap<(Frontend, Client), Record>,
    /// The counts at the moment when the new rules began to serve.
    at_arrival: Option<Counts>,
}

#[derive(Default)]
struct Record {
    /// What was found usual, in how long, and by which route at the last.
    usual: Count,
    usual_for: Duration,
    route: Option<Route>,
    /// The count and the time at which the doubt begins.
    judged: (Count, Duration),
    last_asked: (u64, Duration),
}

impl Witness {
    /// What went unanswered until now is not held against the new rules.
    pub fn arrive(&mut self, counts: &Counts, now: Duration) {
        if self.at_arrival.is_none() {
            self.at_arrival = Some(counts.clone());
            let known = self.records.iter_mut().filter_map(|(key, record)| Some((record, counts.get(key)?)));
            known.for_each(|(record, &count)| record.judged = (count, now));
        }
    }

    /// `now` is the time since the counting began. A suspect is given once, and then starts afresh.
    pub fn read(
        &mut self,
        counts: &Counts,
        now: Duration,
        route: impl Fn(&Frontend) -> Option<Route>,
    ) -> (Traffic, Vec<Suspect>) {
        let (mut traffic, mut suspects, mut last_kept) = (Traffic::default(), Vec::new(), None);
        for (key @ &(frontend, client), &total) in counts {
            let before =
                self.at_arrival.as_ref().map_or(total, |then| then.get(key).copied().unwrap_or_default());
            (traffic.before, traffic.after) = (traffic.before + before, traffic.after + (total - before));
            if before.answered > 0
                && total.answered > before.answered
                && last_kept.replace(frontend) != Some(frontend)
            {
                traffic.frontends += 1;
            }
            let record = self.records.entry(*key).or_default();
            let (count, age) = (total - record.judged.0, now.saturating_sub(record.judged.1));
            if record.last_asked.0 != total.asked {
                record.last_asked = (total.asked, now);
            }
            match record.missing(count, age) {
                Some(true) if age >= SHORTEST_FAULT => {
                    suspects.push(Suspect { frontend, client, count, route: record.route.take() });
                    *record = Record { judged: (total, now), ..Record::default() };
                }
                Some(_) if now.saturating_sub(record.last_asked.1) < LONGEST_SILENCE => {
                    traffic.is_in_doubt = true
                }
                _ => {
                    (record.usual, record.usual_for) = (record.usual + count, record.usual_for + age);
                    (record.judged, record.route) = ((total, now), route(&frontend));
                }
            }
        }
        (traffic, suspects)
    }
}

impl Record {
    /// If under half of the answers that were due came: whether that is enough to go by. More clients that were never let in
    /// lower that share too, but not the answers' rate.
    fn missing(&self, count: Count, age: Duration) -> Option<bool> {
        let (answered, usual) = (count.answered as f64, self.usual.answered as f64);
        let due = count.asked as f64 * (usual / self.usual.asked as f64).min(1.0);
        let at_usual_rate = usual * age.as_secs_f64() / self.usual_for.as_secs_f64();
        (self.usual.answered >= LEAST_ANSWERS && answered < due / 2.0 && answered < 0.75 * at_usual_rate)
            .then_some(due >= LEAST_DUE && at_usual_rate >= LEAST_ANSWERS as f64)
    }
}

impl Suspect {
    /// Whether the backends that answered have gone, some answer and others are new, or other clients are allowed.
    pub fn is_explained_by(&self, route: Option<&Route>) -> bool {
        let Some((then, now)) = self.route.as_ref().zip(route) else { return true };
        let [old, new] = [then, now].map(|route| route.handling(self.client).backends());
        !old.iter().any(|one| new.contains(one))
            || (self.count.answered > 0 && old != new)
            || then.allowed_sources != now.allowed_sources
    }

    /// Whether none of the backends that answered is still ready. One that terminates may have closed its port.
    pub fn is_explained_by_api(&self, claim: Option<&DeclaredRoute>) -> bool {
        let old = self.route.as_ref().map_or(&[][..], |route| route.handling(self.client).backends());
        !claim.iter().flat_map(|claim| &claim.endpoints).any(|one| one.ready && old.contains(&one.address))
    }
}

impl fmt::Display for Suspect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} from {} ({})", self.frontend, self.client, self.count)
    }
}

impl Traffic {
    pub fn signal(&self) -> Signal {
        let verdict = match self.frontends {
            _ if !self.lost.is_empty() => SignalVerdict::Regressed,
            1.. if !self.is_in_doubt => SignalVerdict::Pass,
            _ => SignalVerdict::NotEnoughData,
        };
        Signal {
            name: "real-traffic",
            before: self.before.to_string(),
            after: self.after.to_string(),
            verdict,
        }
    }
}

impl fmt::Display for Traffic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.frontends {
            _ if self.before.asked + self.after.asked == 0 => f.write_str("none seen, so it proves nothing"),
            0 => {
                write!(f, "no frontend answered both before and after ({}), so it proves nothing", self.after)
            }
            frontends => {
                write!(f, "{} on the new rules; {} as before", self.after, counted(frontends, "frontend"))
            }
        }
    }
}

impl fmt::Display for Count {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.asked {
            0 => f.write_str("none seen"),
            asked => write!(f, "{} of {asked} answered", self.answered.min(asked)),
        }
    }
}

impl ops::Add for Count {
    type Output = Count;

    fn add(self, other: Count) -> Count {
        Count { asked: self.asked + other.asked, answered: self.answered + other.answered }
    }
}

impl ops::Sub for Count {
    type Output = Count;

    fn sub(self, other: Count) -> Count {
        Count {
            asked: self.asked.saturating_sub(other.asked),
            answered: self.answered.saturating_sub(other.answered),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{DeclaredEndpoint, Handling, Protocol};

    fn route(ports: &[u16]) -> Route {
        let [from_pod, from_host, from_outside] = [(); 3].map(|()| Handling::Forward {
            backends: ports.iter().copied().map(backend).collect(),
            masquerade: false,
        });
        Route { from_pod, from_host, from_outside, allowed_sources: None, affinity: None }
    }

    fn backend(port: u16) -> std::net::SocketAddr {
        ([10, 0, 0, 1], port).into()
    }

    /// One word a second, `ANSWERED/ASKED`. The new rules begin to serve at `|`.
    fn first_suspect(seconds: &str) -> Option<(usize, Suspect)> {
        let (mut witness, mut total, key) =
            (Witness::default(), Count::default(), (Frontend::at(backend(80), Protocol::Tcp), Client::Pod));
        seconds.split(' ').zip(1..).find_map(|(word, second)| {
            let (answered, asked) = word.trim_end_matches('|').split_once('/').unwrap();
            total = total + Count { asked: asked.parse().unwrap(), answered: answered.parse().unwrap() };
            let (counts, now) = ([(key, total)].into(), Duration::from_secs(second as u64));
            let suspect = witness.read(&counts, now, |_| Some(route(&[1, 2]))).1.pop();
            word.ends_with('|').then(|| witness.arrive(&counts, now));
            Some((second, suspect?))
        })
    }

    #[test]
    fn only_a_lasting_loss_of_what_was_answered_is_suspect() {
        for (seconds, expected) in [
            ("50/50 50/50 0/50 0/99 0/99 0/99", Some(5)),
            ("2/2 2/2 0/1 0/2 0/2 0/2 0/2", Some(7)),
            ("30/30 20/50 20/60 20/60", Some(4)),
            // A pause, a Service that nobody asks, one that never answered, and one lost connection.
            ("50/50 0/50 0/99 200/200 50/50", None),
            ("50/50 0/0 0/0 0/0 0/0", None),
            ("0/50 0/50 0/50 0/50 0/50", None),
            ("5/5 0/2 0/1 0/1 0/1 0/1 0/0 0/1 0/0 0/0 0/0 0/0 0/0 0/0 0/0 0/1", None),
            // Clients that a policy keeps out, from the start or all at once.
            ("1/1 0/0 0/0 0/0 1/1 0/0 0/0 0/0 0/0 1/1 0/4 0/2 0/2 0/2 0/2", None),
            ("3/90 0/20 0/20 0/20 0/20", None),
            ("20/20 20/500 20/500 20/500 20/500", None),
            // The standby's fault, which the new rules do not have.
            ("50/50 0/99 0/200| 50/50 50/50", None),
            ("50/50 0/99 0/200| 0/99 0/99 0/99", Some(6)),
        ] {
            assert_eq!(first_suspect(seconds).map(|(second, _)| second), expected, "{seconds}");
        }
    }

    #[test]
    fn endpoints_explain_a_loss_only_by_changing() {
        let [silent, partly] =
            ["50/50 0/50 0/50 0/50", "50/50 9/50 9/50 9/50"].map(|seconds| first_suspect(seconds).unwrap().1);
        for (ports, expected) in [
            (&[1, 2][..], [false, false]),
            (&[2, 3], [false, true]),
            (&[3], [true, true]),
            (&[], [true, true]),
        ] {
            assert_eq!(
                [&silent, &partly].map(|suspect| suspect.is_explained_by(Some(&route(ports)))),
                expected,
                "{ports:?}"
            );
        }
        assert!(silent.is_explained_by(Some(&Route { allowed_sources: Some([].into()), ..route(&[1, 2]) })));
        for ready in [true, false] {
            let endpoints = vec![DeclaredEndpoint { address: backend(1), ready, on_this_node: None }];
            assert_eq!(
                silent.is_explained_by_api(Some(&DeclaredRoute { endpoints, ..DeclaredRoute::default() })),
                !ready
            );
        }
    }
}
