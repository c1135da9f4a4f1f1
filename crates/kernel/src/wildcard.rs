//! Sockets on every address: in both families whatever `net.ipv6.bindv6only` says, and in IPv4 on a
//! kernel without IPv6.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, UdpSocket},
};

use socket2::{Domain, Socket, Type};

pub fn listen(port: u16) -> io::Result<TcpListener> {
    let socket = bind(Type::STREAM, port)?;
    socket.listen(1024)?;
    Ok(socket.into())
}

pub fn datagrams(port: u16) -> io::Result<UdpSocket> {
    Ok(bind(Type::DGRAM, port)?.into())
}

fn bind(kind: Type, port: u16) -> io::Result<Socket> {
    let (socket, any): (_, IpAddr) = match Socket::new(Domain::IPV6, kind, None) {
        Ok(socket) => socket.set_only_v6(false).map(|()| (socket, Ipv6Addr::UNSPECIFIED.into()))?,
        Err(_) => (Socket::new(Domain::IPV4, kind, None)?, Ipv4Addr::UNSPECIFIED.into()),
    };
    socket.set_reuse_address(kind == Type::STREAM)?;
    socket.bind(&SocketAddr::new(any, port).into())?;
    Ok(socket)
}
