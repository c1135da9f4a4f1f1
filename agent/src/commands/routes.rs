use proxyshift_dataplane::{
    Assessment, Plane,
    routes::{self, Decoded},
};
use proxyshift_driver::Host;
use proxyshift_model::{Client, Frontend, Route};
use proxyshift_terminal::{BAD, Exit, Format, HEADING, PLAIN};
use serde_json::{Value, json};

pub fn decode(assessment: &mut Assessment) -> anyhow::Result<Vec<(Plane, Decoded)>> {
    let planes = assessment.programmed.clone().into_iter();
    planes.map(|plane| Ok((plane, routes::read(assessment, plane, &|_| true)?))).collect()
}

pub fn to_json(decoded: &[(Plane, Decoded)]) -> Value {
    let one = |(plane, decoded): &(Plane, Decoded)| json!({ "mode": plane.mode, "backend": plane.backend, "family": plane.family, "map": decoded.map, "not_understood": decoded.not_understood });
    decoded.iter().map(one).collect()
}

pub fn run(host: &Host, format: Format) -> anyhow::Result<Exit> {
    let mut assessment = Assessment::read(&host.finder.host_root, &host.finder.observe(), &[]);
    let (decoded, problems) = (decode(&mut assessment)?, assessment.snapshot.problems());
    let json = || json!({ "planes": to_json(&decoded), "problems": problems });
    format.print(json, |page| {
        for (plane, decoded) in decoded
            .iter()
            .filter(|(_, decoded)| !decoded.map.routes.is_empty() || !decoded.not_understood.is_empty())
        {
            page.line(HEADING, format!("{} mode, in {}", plane.mode, plane.nat_table()));
            page.table(
                ["FRONTEND", "FROM", "TRAFFIC IS"],
                decoded.map.routes.iter().flat_map(rows).map(|row| (PLAIN, row)),
            );
            decoded.not_understood.iter().for_each(|rule| page.line(BAD, format!("Not understood: {rule}")));
            page.gap();
        }
        problems.iter().for_each(|problem| page.line(BAD, format!("Could not check: {problem}")));
    });
    let is_whole =
        problems.is_empty() && decoded.iter().all(|(_, decoded)| decoded.not_understood.is_empty());
    Ok(if is_whole { Exit::Done } else { Exit::CouldNotCheck })
}

/// One row for each run of clients that are treated alike.
fn rows((frontend, route): (&Frontend, &Route)) -> Vec<[String; 3]> {
    let ranges = route.allowed_sources.iter().map(|ranges| {
        format!("; only from {}", ranges.iter().map(ToString::to_string).collect::<Vec<_>>().join(", "))
    });
    let extras: String =
        ranges.chain(route.affinity.map(|seconds| format!("; sticky for {seconds} s"))).collect();
    let runs = Client::ALL.chunk_by(|a, b| route.handling(*a) == route.handling(*b));
    runs.enumerate()
        .map(|(index, clients)| {
            let from = clients.iter().map(Client::to_string).collect::<Vec<_>>().join(", ");
            [
                if index == 0 { frontend.to_string() } else { String::new() },
                from,
                format!("{}{extras}", route.handling(clients[0])),
            ]
        })
        .collect()
}
