//! Lists and watches the Services and EndpointSlices that kube-proxy sees.

use std::{collections::HashMap, pin::pin, time::Duration};

use futures_util::{StreamExt, stream};
use kube::{
    ResourceExt,
    runtime::watcher::{Config, Event},
};
use proxyshift_model::{Claims, Declared, Release, ServiceEvent};
use tokio::time::{Instant, sleep};

use crate::{
    Backoff, Error, Rest,
    declare::{Place, claims},
    rest::call,
    services::{EndpointSlice, HEADLESS_LABEL, OTHER_PROXY_LABEL, SERVICE_LABEL, Service},
};

const STEADY: Duration = Duration::from_secs(30);
const ZONE_LABEL: &str = "topology.kubernetes.io/zone";

/// Whose view of the Services is wanted.
#[derive(Clone, Debug, Default)]
pub struct Viewer {
    /// Counts only if there is such a Node.
    pub node: Option<String>,
    /// kube-proxy's.
    pub release: Option<Release>,
}

impl Viewer {
    /// For Services, and for EndpointSlices. Through 1.35 either label hides both.
    fn selectors(&self) -> [String; 2] {
        let labels = [OTHER_PROXY_LABEL, HEADLESS_LABEL].map(|label| format!("!{label}"));
        if self.release >= Some(Release::new(1, 36, 0)) {
            labels
        } else {
            [labels.join(","), labels.join(",")]
        }
    }
}

impl Rest {
    /// What the viewer's node should route.
    pub async fn declared(&self, viewer: &Viewer, limit: Duration) -> Result<Declared, Error> {
        let (api, action) = (self.with_limit(limit), "list Services and EndpointSlices");
        let [of_services, of_slices] = viewer.selectors();
        let all = async {
            Ok(tokio::try_join!(
                api.list(action, "/api/v1/services", &of_services),
                api.list(action, "/apis/discovery.k8s.io/v1/endpointslices", &of_slices),
                api.place(viewer),
            ))
        };
        let (services, slices, place) = call(action, limit, all).await??;
        let mut cache = Cache { place, ..Cache::default() };
        services.into_iter().for_each(|service| cache.put_service(service, true));
        slices.into_iter().for_each(|slice| cache.put_slice(slice, true));
        Ok(cache.declared())
    }

    /// Never ends.
    pub async fn watch_services(self, viewer: Viewer, tell: impl Fn(ServiceEvent)) {
        let mut backoff = Backoff::default();
        loop {
            let start = Instant::now();
            let Err(error) = self.watch_until_broken(&viewer, &tell).await else { continue };
            tell(ServiceEvent::Lost(error.to_string()));
            // An account that may list but not watch fails at once, each time.
            if start.elapsed() > STEADY {
                backoff.reset();
            }
            sleep(backoff.pause_after(&error)).await;
        }
    }

    async fn watch_until_broken(&self, viewer: &Viewer, tell: &impl Fn(ServiceEvent)) -> Result<(), Error> {
        let [of_services, of_slices] = viewer.selectors().map(|labels| Config::default().labels(&labels));
        let services = self.watch("watch Services", of_services).map(|event| event.map(Update::Service));
        let slices = self.watch("watch EndpointSlices", of_slices).map(|event| event.map(Update::Slice));
        let (mut updates, mut is_listed) = (pin!(stream::select(services, slices)), [false; 2]);
        let mut cache = Cache { place: self.place(viewer).await?, ..Cache::default() };
        while let Some(update) = updates.next().await.transpose()? {
            let key = update.key().filter(|_| is_listed == [true; 2]);
            let before = key.as_ref().map(|key| cache.claims(key));
            match update {
                Update::Service(Event::Init) => (cache.services, is_listed[0]) = Default::default(),
                Update::Slice(Event::Init) => (cache.slices, is_listed[1]) = Default::default(),
                Update::Service(Event::InitDone) | Update::Slice(Event::InitDone) => {
                    is_listed[usize::from(matches!(update, Update::Slice(_)))] = true;
                    if is_listed == [true; 2] {
                        tell(ServiceEvent::Listed(cache.declared()));
                    }
                }
                Update::Service(Event::Apply(one) | Event::InitApply(one)) => cache.put_service(one, true),
                Update::Service(Event::Delete(one)) => cache.put_service(one, false),
                Update::Slice(Event::Apply(one) | Event::InitApply(one)) => cache.put_slice(one, true),
                Update::Slice(Event::Delete(one)) => cache.put_slice(one, false),
            }
            if let Some((before, now)) =
                before.zip(key.map(|key| cache.claims(&key))).filter(|(before, now)| before != now)
            {
                tell(ServiceEvent::Changed { before, now });
            }
        }
        Ok(())
    }

    async fn place(&self, viewer: &Viewer) -> Result<Place, Error> {
        let Some(name) = &viewer.node else { return Ok(Place::default()) };
        Ok(match self.node(name).read().await {
            Ok(Some(node)) => Place { node: Some(name.clone()), zone: node.labels.get(ZONE_LABEL).cloned() },
            Ok(None) | Err(Error::Refused { code: 403, .. }) => Place::default(),
            Err(error) => return Err(error),
        })
    }
}

enum Update {
    Service(Event<Service>),
    Slice(Event<EndpointSlice>),
}

/// A Service's namespace and name.
type Key = (Option<String>, String);

fn key_of_slice(slice: &EndpointSlice) -> Option<Key> {
    Some((slice.namespace(), slice.labels().get(SERVICE_LABEL)?.clone()))
}

impl Update {
    fn key(&self) -> Option<Key> {
        match self {
            Update::Service(Event::Apply(one) | Event::Delete(one)) => {
                Some((one.namespace(), one.name_any()))
            }
            Update::Slice(Event::Apply(one) | Event::Delete(one)) => key_of_slice(one),
            _ => None,
        }
    }
}

#[derive(Default)]
struct Cache {
    place: Place,
    services: HashMap<Key, Service>,
    /// Each Service's, by name.
    slices: HashMap<Key, Vec<EndpointSlice>>,
}

impl Cache {
    fn put_service(&mut self, service: Service, exists: bool) {
        let key = (service.namespace(), service.name_any());
        if exists {
            self.services.insert(key, service)
        } else {
            self.services.remove(&key)
        };
    }

    fn put_slice(&mut self, slice: EndpointSlice, exists: bool) {
        let Some(key) = key_of_slice(&slice) else { return };
        let mut all = self.slices.remove(&key).unwrap_or_else(|| Vec::with_capacity(1));
        all.retain(|other| other.metadata.name != slice.metadata.name);
        all.extend(exists.then_some(slice));
        all.sort_by(|one, other| one.metadata.name.cmp(&other.metadata.name));
        self.slices.extend((!all.is_empty()).then_some((key, all)));
    }

    fn claims(&self, key: &Key) -> Claims {
        let slices = self.slices.get(key).map_or(&[][..], Vec::as_slice);
        self.services.get(key).map(|service| claims(service, slices, &self.place)).unwrap_or_default()
    }

    fn declared(&self) -> Declared {
        let mut declared = Declared::default();
        self.services.keys().for_each(|key| declared.add(self.claims(key)));
        declared
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn from_1_36_each_label_hides_one_kind() {
        let hidden = |release| {
            let selectors = Viewer { node: None, release: Release::parse(release) }.selectors();
            selectors.map(|selector| selector.replace("!service.kubernetes.io/", ""))
        };
        assert_eq!(hidden("1.35.9"), ["service-proxy-name,headless"; 2]);
        assert_eq!(hidden("unknown"), hidden("1.35.9"));
        assert_eq!(hidden("1.36.0"), ["service-proxy-name", "headless"]);
    }
}
