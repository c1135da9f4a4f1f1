//! IPVS virtual servers over generic netlink.

use std::{
    net::{IpAddr, SocketAddr},
    path::Path,
};

use nix::errno::Errno;
use proxyshift_model::{Family, Protocol};
pub use proxyshift_model::{Listener, RealServer, VirtualServer};

use crate::{
    Error,
    netlink::{Attrs, Messages, NLM_F_DUMP, Socket, address_family, address_from, body, octets},
};

const NEW_SERVICE: u8 = 1;
const DELETE_SERVICE: u8 = 3;
const GET_SERVICE: u8 = 4;
const NEW_DESTINATION: u8 = 5;
const DELETE_DESTINATION: u8 = 7;
const GET_DESTINATION: u8 = 8;

const SERVICE: u16 = 1;
const DESTINATION: u16 = 2;

/// Set by the kernel on every virtual server that it lists.
const HASHED: u32 = 2;

/// Asking by netlink would load the module; this does not.
pub fn is_loaded() -> bool {
    Path::new("/proc/thread-self/net/ip_vs").exists()
}

pub struct Connection {
    socket: Socket,
    family: u16,
}

impl Connection {
    pub fn open() -> Result<Connection, Error> {
        const GET_FAMILY: u8 = 3;
        let (mut socket, mut request) = (Socket::generic()?, Messages::default());
        request.begin(libc::GENL_ID_CTRL as u16, 0, &[GET_FAMILY, 1, 0, 0]).name(2, "IPVS");
        let family =
            body(socket.get("find IPVS", &request)?).ne16(1).ok_or(Error::Malformed("the IPVS family"))?;
        Ok(Connection { socket, family })
    }

    pub fn read(&mut self) -> Result<Vec<VirtualServer>, Error> {
        let (mut request, mut servers) = (Messages::default(), Vec::new());
        self.begin(&mut request, GET_SERVICE, NLM_F_DUMP);
        self.socket.dump("list virtual servers", &request, |payload| {
            servers.push(virtual_server(body(payload).nested(SERVICE)));
        })?;
        let mut servers: Vec<_> =
            servers.into_iter().collect::<Option<_>>().ok_or(Error::Malformed("an IPVS virtual server"))?;
        servers.iter_mut().try_for_each(|server| self.read_real_servers(server))?;
        Ok(servers)
    }

    fn read_real_servers(&mut self, server: &mut VirtualServer) -> Result<(), Error> {
        let (mut request, mut found) = (Messages::default(), Vec::new());
        self.begin(&mut request, GET_DESTINATION, NLM_F_DUMP)
            .nest(SERVICE, |out| identify(out, server.listener));
        self.socket.dump("list real servers", &request, |payload| {
            found.push(real_server(server.listener.family(), body(payload).nested(DESTINATION)));
        })?;
        server.real_servers =
            found.into_iter().collect::<Option<_>>().ok_or(Error::Malformed("an IPVS real server"))?;
        Ok(())
    }

    /// One by one, never by a flush. Those already gone are no error.
    pub fn delete(&mut self, listeners: impl IntoIterator<Item = Listener>) -> Result<(), Error> {
        let mut requests = Messages::default();
        for listener in listeners {
            self.begin(&mut requests, DELETE_SERVICE, 0).nest(SERVICE, |out| identify(out, listener));
        }
        self.socket.execute_all("delete a virtual server", &requests, &[Errno::ESRCH])
    }

    /// Adds what is missing, and leaves what exists as it is.
    pub fn create<'a>(&mut self, servers: impl IntoIterator<Item = &'a VirtualServer>) -> Result<(), Error> {
        let mut requests = Messages::default();
        for server in servers {
            self.begin(&mut requests, NEW_SERVICE, 0).nest(SERVICE, |out| {
                let flags_and_mask = [server.flags.to_ne_bytes(), [0xff; 4]].concat();
                identify(out, server.listener).name(6, &server.scheduler).put(7, &flags_and_mask);
                out.ne32(8, server.timeout).ne32(9, server.netmask);
                server.persistence_engine.iter().fold(out, |out, engine| out.name(11, engine))
            });
            self.about_real_servers(&mut requests, NEW_DESTINATION, server);
        }
        self.socket.execute_all("create a virtual server", &requests, &[Errno::EEXIST])
    }

    pub fn get(&mut self, listener: Listener) -> Result<Option<VirtualServer>, Error> {
        let mut request = Messages::default();
        self.begin(&mut request, GET_SERVICE, 0).nest(SERVICE, |out| identify(out, listener));
        let mut server = match self.socket.get("read a virtual server", &request) {
            Err(error) if error.errno() == Some(Errno::ESRCH) => return Ok(None),
            found => virtual_server(body(found?).nested(SERVICE))
                .ok_or(Error::Malformed("an IPVS virtual server"))?,
        };
        self.read_real_servers(&mut server)?;
        Ok(Some(server))
    }

    /// Adds the listed real servers to those of the virtual servers that still exist.
    pub fn add_real_servers(&mut self, servers: &[VirtualServer]) -> Result<(), Error> {
        let mut requests = Messages::default();
        servers.iter().for_each(|server| self.about_real_servers(&mut requests, NEW_DESTINATION, server));
        self.socket.execute_all("add a real server", &requests, &[Errno::EEXIST, Errno::ESRCH])
    }

    /// Deletes only the listed real servers. With `expire_nodest_conn`, their connections go too.
    pub fn delete_real_servers(&mut self, servers: &[VirtualServer]) -> Result<(), Error> {
        let mut requests = Messages::default();
        servers.iter().for_each(|server| self.about_real_servers(&mut requests, DELETE_DESTINATION, server));
        self.socket.execute_all("delete a real server", &requests, &[Errno::ENOENT, Errno::ESRCH])
    }

    fn about_real_servers(&self, requests: &mut Messages, command: u8, server: &VirtualServer) {
        for real in &server.real_servers {
            self.begin(requests, command, 0)
                .nest(SERVICE, |out| identify(out, server.listener))
                .nest(DESTINATION, |out| describe(out, real));
        }
    }

    fn begin<'a>(&self, messages: &'a mut Messages, command: u8, flags: u16) -> &'a mut Messages {
        messages.begin(self.family, flags, &[command, 1, 0, 0])
    }
}

fn identify(out: &mut Messages, listener: Listener) -> &mut Messages {
    out.put(1, &u16::from(address_family(listener.family())).to_ne_bytes());
    match listener {
        Listener::Mark(_, mark) => out.ne32(5, mark),
        Listener::Address(protocol, address) => out
            .put(2, &u16::from(protocol.number()).to_ne_bytes())
            .put(3, &padded(address.ip()))
            .put(4, &address.port().to_be_bytes()),
    }
}

fn describe<'a>(out: &'a mut Messages, real: &RealServer) -> &'a mut Messages {
    let (tunnel_type, tunnel_port, tunnel_flags) = real.tunnel;
    out.put(1, &padded(real.address.ip()))
        .put(2, &real.address.port().to_be_bytes())
        .ne32(3, real.forwarding)
        .ne32(4, real.weight)
        .ne32(5, real.thresholds.0)
        .ne32(6, real.thresholds.1)
        .put(11, &u16::from(address_family(Family::of(real.address.ip()))).to_ne_bytes())
        .put(13, &[tunnel_type])
        .put(14, &tunnel_port.to_be_bytes())
        .put(15, &tunnel_flags.to_ne_bytes())
}

/// IPVS gives every address 16 bytes.
fn padded(address: IpAddr) -> Vec<u8> {
    let mut bytes = octets(address);
    bytes.resize(16, 0);
    bytes
}

fn address(family: Family, bytes: &[u8]) -> Option<IpAddr> {
    address_from(bytes.get(..if family == Family::V4 { 4 } else { 16 })?)
}

fn family(number: u16) -> Family {
    if i32::from(number) == libc::AF_INET6 { Family::V6 } else { Family::V4 }
}

pub(crate) fn virtual_server(attributes: Attrs<'_>) -> Option<VirtualServer> {
    let family = family(attributes.ne16(1)?);
    let listener = match attributes.ne32(5) {
        Some(mark) => Listener::Mark(family, mark),
        None => Listener::Address(
            Protocol::from_number(attributes.ne16(2)?.try_into().ok()?)?,
            SocketAddr::new(address(family, attributes.bytes(3)?)?, attributes.be16(4)?),
        ),
    };
    Some(VirtualServer {
        listener,
        scheduler: attributes.name(6)?,
        flags: attributes.ne32(7)? & !HASHED,
        timeout: attributes.ne32(8)?,
        netmask: attributes.ne32(9)?,
        persistence_engine: attributes.name(11),
        real_servers: Vec::new(),
    })
}

pub(crate) fn real_server(server_family: Family, attributes: Attrs<'_>) -> Option<RealServer> {
    let family = attributes.ne16(11).map_or(server_family, family);
    Some(RealServer {
        address: SocketAddr::new(address(family, attributes.bytes(1)?)?, attributes.be16(2)?),
        forwarding: attributes.ne32(3)?,
        weight: attributes.ne32(4)?,
        thresholds: (attributes.ne32(5)?, attributes.ne32(6)?),
        tunnel: (
            attributes.u8(13).unwrap_or(0),
            attributes.be16(14).unwrap_or(0),
            attributes.ne16(15).unwrap_or(0),
        ),
        active_connections: attributes.ne32(7)?,
    })
}
