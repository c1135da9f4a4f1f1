//! kubectl's own flags for choosing a cluster.

use std::{
    path::PathBuf,
    process::Command,
    time::{Duration, Instant},
};

use kube::{
    Client, Config,
    config::{KubeConfigOptions, Kubeconfig},
};
use proxyshift_cluster::{Error, Rest};

#[derive(clap::Args, Clone, Debug)]
#[command(next_help_heading = "Global options")]
pub struct Connection {
    /// The kubeconfig file to use
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,

    /// The kubeconfig context to use
    #[arg(long, global = true, value_name = "NAME")]
    pub context: Option<String>,

    /// The kubeconfig cluster to use
    #[arg(long, global = true, value_name = "NAME")]
    cluster: Option<String>,

    /// The kubeconfig user to use
    #[arg(long, global = true, value_name = "NAME")]
    user: Option<String>,

    /// The user to impersonate
    #[arg(long = "as", global = true, value_name = "USER")]
    impersonate: Option<String>,

    /// The agents' namespace [default: wherever their DaemonSet is]
    #[arg(short, long, global = true, value_name = "NAME")]
    pub namespace: Option<String>,

    /// How long to wait for each answer of the API server
    #[arg(long, global = true, value_name = "DURATION", default_value = "30s", value_parser = proxyshift_model::period)]
    request_timeout: Duration,
}

impl Connection {
    /// Returns once the API server has answered.
    pub async fn open(&self) -> Result<Rest, Error> {
        let config = self.config().await?;
        // Only kubectl stores the tokens that a provider refreshes, and a refresh token may serve only once.
        let has_provider = config.auth_info.auth_provider.is_some();
        #[cfg(unix)]
        let server = config.cluster_url.to_string();
        let start = Instant::now();
        let direct = async { self.reach(proxyshift_cluster::client(config).map_err(unusable)?).await }.await;
        if (direct.is_ok() && !has_provider) || start.elapsed() >= self.limit() {
            return direct;
        }
        #[cfg(unix)]
        if let Some(client) = crate::through_kubectl::client(&self.kubectl(), &server, self.limit()).await {
            return self.reach(client).await.or(direct);
        }
        direct
    }

    async fn reach(&self, client: Client) -> Result<Rest, Error> {
        let api = Rest::new(client, self.limit());
        match api.get("reach the API server", "/version").await {
            Ok(_) | Err(Error::Refused { code: 403, .. }) => Ok(api),
            Err(error) => Err(error),
        }
    }

    /// As with kubectl, 0 is no limit.
    fn limit(&self) -> Duration {
        Some(self.request_timeout).filter(|limit| !limit.is_zero()).unwrap_or(Duration::from_secs(86_400))
    }

    /// There is none in a pod.
    pub fn context_name(&self) -> String {
        let current = || self.read().ok()?.current_context;
        self.context.clone().or_else(current).unwrap_or_else(|| "(no context)".to_owned())
    }

    /// `context a, cluster b at https://c`
    pub fn describe(&self) -> String {
        let (file, name) = (self.read().unwrap_or_default(), self.context_name());
        let of_context =
            file.contexts.into_iter().find(|one| one.name == name).and_then(|one| Some(one.context?.cluster));
        let Some(cluster) = self.cluster.clone().or(of_context) else {
            return "this pod's cluster".to_owned();
        };
        let server =
            file.clusters.into_iter().find(|one| one.name == cluster).and_then(|one| one.cluster?.server);
        format!("context {name}, cluster {cluster} at {}", server.unwrap_or_default())
    }

    async fn config(&self) -> Result<Config, Error> {
        let Connection { context, cluster, user, .. } = self.clone();
        let is_default = self.kubeconfig.is_none() && context.is_none();
        let options = KubeConfigOptions { context, cluster, user };
        let mut config = match self.read() {
            Ok(file) => Config::from_custom_kubeconfig(file, &options).await.map_err(unusable)?,
            // As kubectl does in a pod.
            Err(error) => Config::incluster().ok().filter(|_| is_default).ok_or(error)?,
        };
        config.auth_info.impersonate = self.impersonate.clone().or(config.auth_info.impersonate);
        Ok(config)
    }

    pub fn read(&self) -> Result<Kubeconfig, Error> {
        proxyshift_cluster::read_kubeconfig(self.kubeconfig.as_deref())
    }

    /// `kubectl`, for the same cluster.
    pub fn kubectl(&self) -> Command {
        let mut command = Command::new("kubectl");
        let flags = [
            ("context", &self.context),
            ("cluster", &self.cluster),
            ("user", &self.user),
            ("as", &self.impersonate),
        ];
        command.args(
            flags.into_iter().filter_map(|(name, value)| Some(format!("--{name}={}", value.as_ref()?))),
        );
        command.envs(self.kubeconfig.iter().map(|file| ("KUBECONFIG", file)));
        command
    }

    /// `script`, with each `kubectl` in it aimed at the same cluster.
    pub fn aimed(&self, script: &str) -> String {
        let (kubectl, file) = (self.kubectl(), self.kubeconfig.iter());
        let flags = (kubectl.get_args().map(|flag| flag.to_string_lossy().into_owned()))
            .chain(file.map(|file| format!("--kubeconfig={}", file.display())));
        let quoted = flags.map(|flag| format!("{} ", shlex::try_quote(&flag).unwrap_or_default()));
        script.replace("kubectl ", &format!("kubectl {}", String::from_iter(quoted)))
    }

    /// `helm`, for the same cluster. `None` if a flag was given that Helm has no match for.
    pub fn helm(&self) -> Option<Command> {
        let mut command = Command::new("helm");
        command.args(self.context.iter().map(|name| format!("--kube-context={name}")));
        command.args(self.impersonate.iter().map(|name| format!("--kube-as-user={name}")));
        command.envs(self.kubeconfig.iter().map(|file| ("KUBECONFIG", file)));
        (self.cluster.is_none() && self.user.is_none()).then_some(command)
    }
}

fn unusable(error: impl ToString) -> Error {
    Error::Kubeconfig(error.to_string())
}
