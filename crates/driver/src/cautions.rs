//! What a handover cannot keep, said before it starts.

use proxyshift_kernel::ipvs::VirtualServer;
use proxyshift_model::{Form, KubeProxy, Mode, Protocol, Release, counted};
use proxyshift_standby::Routes;

pub(crate) fn foresee(
    proxy: &KubeProxy,
    to: Mode,
    routes: &Routes,
    foreign_servers: &[VirtualServer],
) -> Vec<String> {
    let sticky = routes.routes().filter(|(_, route)| route.affinity.is_some()).count();
    let has_udp = routes
        .routes()
        .any(|(frontend, route)| frontend.protocol == Protocol::Udp && !route.backends().is_empty());
    let cautions = [
        (
            proxy.mode == to && proxy.process.as_ref().is_some_and(|process| process.form == Form::Pod),
            "the rehearsal ran this pod's image and configuration, and the next pod's may differ".to_owned(),
        ),
        (
            to == Mode::Ipvs && sticky > 0,
            format!(
                "IPVS cannot be told who was where, so clients of {} may change endpoint once",
                counted(sticky, "sticky frontend")
            ),
        ),
        (
            to == Mode::Nftables && !foreign_servers.is_empty(),
            format!(
                "kube-proxy will flush {} of another program: they are put back at once, but their open connections end",
                counted(foreign_servers.len(), "virtual server")
            ),
        ),
        (
            has_udp && proxy.release.is_some_and(|release| release < Release::new(1, 32, 0)),
            "this kube-proxy release forgets UDP flows at every start, so they may change endpoint"
                .to_owned(),
        ),
    ];
    cautions.into_iter().filter_map(|(applies, text)| applies.then_some(text)).collect()
}
