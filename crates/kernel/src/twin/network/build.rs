//! Writes a [`Network`] into a new namespace.

use std::{collections::BTreeSet, path::Path};

use nix::errno::Errno;
use proxyshift_model::Family;

use super::{
    ADDRESS, Interface, LOOPBACK, Network, ROUTE, after, destination, dump, family, next_hops, route,
};
use crate::{
    Error,
    netlink::{Messages, NLM_F_APPEND, NLM_F_CREATE, Socket},
    twin::{Device, devices, sysctls},
    xtables::extensions::Struct,
};

const ON_LINK: u8 = 4;

impl Network {
    fn index(&self, on_the_node: u32) -> u32 {
        self.renumbered.get(&on_the_node).copied().unwrap_or(on_the_node)
    }

    /// Writes it all into the calling thread's namespace, which is new. Also says which routes the kernel refused.
    pub(in crate::twin) fn build(&self) -> Result<(Vec<Device>, Vec<String>), Error> {
        sysctls::OF_EVERY_TWIN.iter().try_for_each(|(path, value)| sysctls::write(Path::new(path), value))?;
        let mut socket = Socket::route()?;
        let hops = self.links_of_next_hops();
        let devices = self.build_links(&mut socket, &hops)?;

        let mut requests = Messages::default();
        self.address_messages.iter().for_each(|address| self.add_address_to(&mut requests, address));
        socket.execute_all("copy an address", &requests, &[Errno::EEXIST, Errno::ENODEV])?;

        let refused = self.build_routes(&mut socket)?;
        // Only now, since a route with several next hops can keep one whose link is down.
        let mut requests = Messages::default();
        for Interface { link, .. } in
            self.interfaces.iter().filter(|one| !one.link.up && hops.contains(&one.link.index))
        {
            requests.begin(libc::RTM_SETLINK, 0, &header(self.index(link.index), false));
        }
        socket.execute_all("take a link down", &requests, &[])?;

        let mut requests = Messages::default();
        for rule in dump(&mut socket, libc::RTM_GETRULE, ROUTE, |rule| family(rule).is_some())? {
            requests.begin(libc::RTM_DELRULE, 0, &rule);
        }
        for rule in &self.rule_messages {
            const PRIORITY: u16 = 6;
            // The kernel lists no priority of 0, and chooses another for a rule without one.
            let priority = after(rule, ROUTE).ne32(PRIORITY).unwrap_or(0);
            requests.begin(libc::RTM_NEWRULE, NLM_F_CREATE, rule).ne32(PRIORITY, priority);
        }
        socket.execute_all("copy a policy rule", &requests, &[])?;
        Ok((devices, refused))
    }

    fn build_routes(&self, socket: &mut Socket) -> Result<Vec<String>, Error> {
        // A gateway needs its own route first.
        let mut routes: Vec<_> = self.route_messages.iter().collect();
        routes.sort_by_key(|message| route(message).is_some_and(|route| route.gateway.is_some()));
        let mut requests = Messages::default();
        routes.iter().for_each(|route| self.add_route_to(&mut requests, route, 0));
        // A route goes on working when the one to its gateway is deleted, but can then be made only so.
        let (mut again, mut refused) = (Messages::default(), Vec::new());
        let mut execute = |requests: &Messages| {
            // A pod's link may have come or gone between two lists.
            let matters =
                |number| !matches!(Errno::from_raw(number), Errno::EEXIST | Errno::ENETDOWN | Errno::ENODEV);
            socket
                .execute_each("copy a route", requests)
                .map(|all| all.into_iter().filter(move |one| matters(one.1)))
        };
        for route in execute(&requests)?.filter_map(|(index, _)| routes.get(index)) {
            self.add_route_to(&mut again, route, ON_LINK);
            refused.push(route);
        }
        let describe = |(index, number)| {
            let network = destination(refused.get::<usize>(index)?)?;
            Some(format!("{network} ({})", Errno::from_raw(number).desc()))
        };
        Ok(execute(&again)?.filter_map(describe).collect())
    }

    fn links_of_next_hops(&self) -> BTreeSet<u32> {
        let lists =
            self.route_messages.iter().filter_map(|route| after(route, ROUTE).bytes(libc::RTA_MULTIPATH));
        lists.flat_map(next_hops).map(|(_, link)| link).collect()
    }

    /// No link but `hops` may be up for a while: going down would cost `kube-ipvs0` its IPv6 addresses.
    fn build_links(&self, socket: &mut Socket, hops: &BTreeSet<u32>) -> Result<Vec<Device>, Error> {
        let mut requests = Messages::default();
        // Tunnels such as tunl0 come with every namespace, and cannot be deleted.
        for &index in self.renumbered.keys() {
            requests.begin(libc::RTM_SETLINK, 0, &header(index, false));
            requests.name(libc::IFLA_IFNAME, &format!("unused-{index}"));
        }
        socket.execute_all("rename a tunnel", &requests, &[])?;

        devices::prepare(self.interfaces.len())?;
        let (mut devices, mut requests) = (Vec::new(), Messages::default());
        for Interface { link, group, .. } in &self.interfaces {
            let index = self.index(link.index);
            if link.kind.as_deref() == Some("dummy") {
                let mut request = Messages::default();
                request.begin(libc::RTM_NEWLINK, NLM_F_CREATE, &header(index, false));
                request.name(libc::IFLA_IFNAME, &link.name);
                request.nest(libc::IFLA_LINKINFO, |info| info.name(libc::IFLA_INFO_KIND, "dummy"));
                socket.execute_all("copy a dummy link", &request, &[])?;
            } else if index != LOOPBACK {
                devices.push(Device::create(&link.name, index)?);
            }
            let is_up = link.up || hops.contains(&link.index);
            requests.begin(libc::RTM_SETLINK, 0, &header(index, is_up)).ne32(libc::IFLA_GROUP, *group);
        }
        self.sysctls.iter().try_for_each(|(path, value)| sysctls::write(path, value))?;
        socket.execute_all("bring a link up", &requests, &[])?;
        Ok(devices)
    }

    fn add_address_to(&self, requests: &mut Messages, address: &[u8]) {
        let Some(index) = Struct(address).u32(4) else { return };
        let header = [[address[0], address[1], 0, address[3]], self.index(index).to_ne_bytes()];
        let is_kept = |kind| {
            [libc::IFA_ADDRESS, libc::IFA_LOCAL, libc::IFA_BROADCAST, libc::IFA_CACHEINFO].contains(&kind)
        };
        // Loopback's network is local by the route that comes with its address.
        let own_route = if index == LOOPBACK && family(address) == Some(Family::V4) {
            0
        } else {
            libc::IFA_F_NOPREFIXROUTE
        };
        requests
            .begin(libc::RTM_NEWADDR, NLM_F_CREATE, header.as_flattened())
            .copy(after(address, ADDRESS), is_kept)
            .ne32(libc::IFA_FLAGS, libc::IFA_F_NODAD | own_route);
    }

    fn add_route_to(&self, requests: &mut Messages, route: &[u8], more_flags: u8) {
        let (Some(header), attributes) = (route.get(..8), after(route, ROUTE)) else { return };
        let flags = Struct(route).u32(8).unwrap_or(0) & u32::from(ON_LINK) | u32::from(more_flags);
        let copied = [libc::RTA_DST, libc::RTA_SRC, libc::RTA_GATEWAY, libc::RTA_VIA, libc::RTA_PRIORITY];
        let copied = |kind| {
            copied.contains(&kind) || [libc::RTA_PREFSRC, libc::RTA_TABLE, libc::RTA_FLOW].contains(&kind)
        };
        requests.begin(
            libc::RTM_NEWROUTE,
            NLM_F_CREATE | NLM_F_APPEND,
            &[header, &flags.to_ne_bytes()].concat(),
        );
        requests.copy(attributes, copied);
        // A next hop object that discards is listed with loopback as its link, which IPv4 does not take.
        let discards = family(route) == Some(Family::V4) && header[7] == libc::RTN_BLACKHOLE;
        if let Some(link) = attributes.ne32(libc::RTA_OIF).filter(|_| !discards) {
            requests.ne32(libc::RTA_OIF, self.index(link));
        }
        if let Some(hops) = attributes.bytes(libc::RTA_MULTIPATH) {
            let hop = |(hop, link): (&[u8], u32)| {
                [
                    &[hop[0], hop[1], hop[2] & ON_LINK | more_flags, hop[3]],
                    &self.index(link).to_ne_bytes(),
                    &hop[8..],
                ]
                .concat()
            };
            requests.put(libc::RTA_MULTIPATH, &next_hops(hops).flat_map(hop).collect::<Vec<_>>());
        }
    }
}

fn header(index: u32, up: bool) -> Vec<u8> {
    [0, index, u32::from(up), 1].map(u32::to_ne_bytes).concat()
}
