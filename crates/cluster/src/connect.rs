use std::{str::FromStr, time::Duration};

use kube::{Client, Config, config::KubeConfigOptions};
use proxyshift_model::printable;

use crate::{Error, Rest, read_kubeconfig, throttle, tls};

/// An API server's own address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Server {
    url: String,
    /// The name to expect in its certificate, where that is not the URL's.
    pub tls_name: Option<String>,
}

impl Server {
    pub fn url(&self) -> &str {
        &self.url
    }
}

impl FromStr for Server {
    type Err = Error;

    /// Takes HTTPS only, since a token is sent there.
    fn from_str(text: &str) -> Result<Server, Error> {
        let (scheme, rest) = text.trim().split_once("://").unwrap_or(("https", text.trim()));
        let url = format!("https://{rest}");
        let has_host = url.parse().map(Config::new).is_ok_and(|config| config.cluster_url.host().is_some());
        if !scheme.eq_ignore_ascii_case("https") || !has_host {
            return Err(Error::Address(printable(text).into_owned()));
        }
        Ok(Server { url, tls_name: None })
    }
}

/// Who we are to the API server, and which certificates we trust.
pub struct Credentials {
    config: Config,
    in_cluster: bool,
}

impl Credentials {
    /// From `KUBECONFIG` if that is set, else from the pod's service account.
    pub async fn load() -> Result<Credentials, Error> {
        let in_cluster = Credentials::are_the_pods();
        let config = if in_cluster {
            Config::incluster().map_err(|error| Error::NoCredentials(error.to_string()))?
        } else {
            let loaded =
                Config::from_custom_kubeconfig(read_kubeconfig(None)?, &KubeConfigOptions::default()).await;
            loaded.map_err(|error| Error::Kubeconfig(error.to_string()))?
        };
        Ok(Credentials { config, in_cluster })
    }

    /// Whether `load` takes the service account.
    pub fn are_the_pods() -> bool {
        std::env::var_os("KUBECONFIG").is_none_or(|path| path.is_empty())
    }

    pub async fn of_kubeconfig(document: serde_json::Value) -> Result<Credentials, Error> {
        let kubeconfig =
            serde_json::from_value(document).map_err(|error| Error::Kubeconfig(error.to_string()))?;
        let loaded = Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await;
        Ok(Credentials {
            config: loaded.map_err(|error| Error::Kubeconfig(error.to_string()))?,
            in_cluster: false,
        })
    }

    /// Whether, given no server, they lead through the `kubernetes` Service, and so through kube-proxy.
    pub fn depend_on_kube_proxy(&self) -> bool {
        self.in_cluster
    }

    /// Sends nothing yet.
    pub fn rest(self, server: Option<&Server>) -> Result<Rest, Error> {
        Ok(Rest::new(self.client(server)?, Duration::from_secs(5)))
    }

    fn client(self, server: Option<&Server>) -> Result<Client, Error> {
        let mut config = self.config;
        if let Some(server) = server {
            config.cluster_url = server.url.parse().map_err(|_| Error::Address(server.url.clone()))?;
            config.tls_server_name = server.tls_name.clone().or(config.tls_server_name);
        }
        config.connect_timeout = Some(Duration::from_secs(5));
        // An HTTP proxy may itself lie behind a Service. kube's own retries would outlast a call's limit.
        config.proxy_url = None;
        config.default_retry = false;
        tls::client(config)
            .map(throttle::honouring_retry_after)
            .map_err(|error| Error::of("set up the API client", error))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_is_always_https() {
        for text in ["https://api:6443", " HTTPS://api:6443\n", "api:6443"] {
            assert_eq!(text.parse::<Server>().unwrap().url(), "https://api:6443");
        }
        for text in ["http://api:8080", "", "https://", "a b"] {
            assert!(text.parse::<Server>().is_err(), "{text}");
        }
    }
}
