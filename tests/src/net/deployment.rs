//! Pods that are replaced one by one, as a Deployment's are. They live in pod b, at addresses in 10.245.0.0/16.

use std::{
    collections::VecDeque,
    fs,
    io::{BufRead, BufReader, Write},
    net::{IpAddr, Ipv4Addr, TcpStream},
    path::{Path, PathBuf},
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{ONCE, READY, echo::Echo};
use crate::{Lab, NODE_NAME, Port, Process, Service, eventually};

/// Behind the Service `rolling`. Change it with `Deployment { replicas: 1, ..Deployment::default() }`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Deployment {
    pub replicas: usize,
    pub per_second: u32,
    /// How long a pod answers after it has left the Service.
    pub grace: Duration,
    /// After each replacement it asks the Service until the new pod answers, and prints how long that took.
    pub is_timed: bool,
}

impl Default for Deployment {
    fn default() -> Self {
        Self { replicas: 3, per_second: 1, grace: Duration::from_secs(3), is_timed: false }
    }
}

impl Deployment {
    pub const TCP: &str = "10.96.0.50:80";
    pub const UDP: &str = "10.96.0.50:53";
}

#[must_use = "dropping it ends the pods"]
pub struct RunningDeployment {
    process: Process,
    wanted: PathBuf,
    _api: Process,
}

impl Lab {
    /// Creates the Service with its first pods, named `pod-1` and so on. It does not wait for kube-proxy.
    #[track_caller]
    pub fn deploy(&self, deployment: Deployment) -> RunningDeployment {
        self.sh("ip route replace 10.245.0.0/16 via 10.244.0.4 dev pod-b onlink");
        self.b.sh("ip route replace local 10.245.0.0/16 dev lo");
        self.api.create([Service::new("rolling", "10.96.0.50", &[]).ports(&[Port::TCP, Port::UDP])]);
        let (api, wanted) = (self.b.spawn("exec kubectl proxy"), self.write("replacements", "0"));
        eventually("kubectl serves the API", || api.stdout().contains("Starting"));
        let json = serde_json::to_string(&deployment).expect("a deployment is plain data");
        let process = self
            .b
            .spawn_program("deployment", &["proxyshift-lab", "deploy", &json, &wanted.to_string_lossy()]);
        eventually("the pods are ready", || process.stderr().contains(READY) || !process.is_running());
        assert!(process.is_running(), "the pods have ended: {}", process.stderr());
        RunningDeployment { process, wanted, _api: api }
    }
}

impl RunningDeployment {
    /// Has so many pods replaced in all, without waiting for that.
    pub fn replace_up_to(&self, count: usize) {
        fs::write(&self.wanted, count.to_string()).expect("cannot write to the lab's directory");
    }

    /// One for each replacement so far. Unless it is timed, that is how long the API server took.
    #[track_caller]
    pub fn delays(&self) -> Vec<Duration> {
        assert!(self.process.is_running(), "the pods have ended: {}", self.process.stderr());
        self.process
            .stdout()
            .lines()
            .filter_map(|line| line.parse().ok())
            .map(Duration::from_secs_f64)
            .collect()
    }

    /// Returns once so many more have been replaced.
    #[track_caller]
    pub fn replace(&self, count: usize) {
        let all = self.delays().len() + count;
        self.replace_up_to(all);
        eventually("the pods are replaced", || self.delays().len() >= all);
    }
}

/// Runs in pod b.
pub fn deploy(deployment: &Deployment, wanted: &Path) -> Result<()> {
    let address = |number: usize| IpAddr::from(Ipv4Addr::from_bits(0x0af5_0000 + number as u32));
    let start = |number| Echo::start(&format!("pod-{number}"), address(number));
    let api = ureq::Agent::config_builder().proxy(None).build().new_agent();
    let publish = |replaced: usize| {
        let endpoint = |number| json!({"addresses": [address(number)], "nodeName": NODE_NAME});
        let endpoints: Value = (replaced + 1..=replaced + deployment.replicas).map(endpoint).collect();
        let slice =
            "http://127.0.0.1:8001/apis/discovery.k8s.io/v1/namespaces/default/endpointslices/rolling-ipv4";
        let request = api.patch(slice).content_type("application/merge-patch+json");
        request.send(json!({"endpoints": endpoints}).to_string())?.body_mut().read_to_string()
    };
    let mut pods = (1..=deployment.replicas).map(start).collect::<Result<VecDeque<_>>>()?;
    publish(0)?;
    eprintln!("{READY}");
    let (mut replaced, mut leaving, mut due) = (0, VecDeque::new(), Instant::now());
    loop {
        sleep(Duration::from_millis(5));
        leaving.retain(|(since, _): &(Instant, _)| since.elapsed() < deployment.grace);
        let now = Instant::now();
        if now < due || fs::read_to_string(wanted)?.parse().unwrap_or(0) <= replaced {
            continue;
        }
        let interval = Duration::from_secs(1) / deployment.per_second;
        (replaced, due) = (replaced + 1, due.max(now - interval) + interval);
        pods.push_back(start(replaced + deployment.replicas)?);
        publish(replaced)?;
        leaving.push_back((Instant::now(), pods.pop_front()));
        while deployment.is_timed && !ask()?.starts_with(&format!("pod-{} ", replaced + deployment.replicas))
        {
            ensure!(now.elapsed() < Duration::from_secs(60), "the new pod gets no connection");
            sleep(Duration::from_millis(2));
        }
        println!("{}", now.elapsed().as_secs_f64());
    }
}

fn ask() -> Result<String> {
    let (mut stream, mut answer) = (TcpStream::connect(Deployment::TCP)?, String::new());
    stream.write_all(ONCE)?;
    BufReader::new(stream).read_line(&mut answer)?;
    Ok(answer)
}
