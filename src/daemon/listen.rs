//! The addresses that the daemons listen on, and their sockets.

use std::{
    fmt, io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    str::FromStr,
};

use socket2::{Domain, Socket, Type};
use tokio::net::TcpListener;

/// `ip:port`, or `:port` for every address of both families.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ListenAddress {
    Everywhere(u16),
    At(SocketAddr),
}

impl FromStr for ListenAddress {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim().to_lowercase().replace("localhost:", "127.0.0.1:");
        let port = text.strip_prefix(':').unwrap_or(&text).parse().map(Self::Everywhere);
        port.or_else(|_| text.parse().map(Self::At))
            .map_err(|_| "write it like :10480, 127.0.0.1:10480 or [::1]:10480".into())
    }
}

impl fmt::Display for ListenAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Everywhere(port) => write!(f, ":{port}"),
            Self::At(address) => address.fmt(f),
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("cannot listen on {address} ({cause}); free that address, or choose another with {flag}")]
pub struct ListenError {
    address: ListenAddress,
    flag: &'static str,
    #[source]
    pub cause: io::Error,
}

impl ListenAddress {
    pub fn port(self) -> u16 {
        match self {
            Self::Everywhere(port) => port,
            Self::At(address) => address.port(),
        }
    }

    /// `flag` is the option that sets this address, for the error message.
    pub fn tcp(self, flag: &'static str) -> Result<TcpListener, ListenError> {
        let listen = || {
            let socket = self.bind(Type::STREAM)?;
            socket.listen(4096)?;
            TcpListener::from_std(socket.into())
        };
        listen().map_err(|cause| ListenError { address: self, flag, cause })
    }

    /// Like [`Self::tcp`]. The socket is non-blocking.
    pub fn udp(self, flag: &'static str) -> Result<std::net::UdpSocket, ListenError> {
        self.bind(Type::DGRAM).map(Into::into).map_err(|cause| ListenError { address: self, flag, cause })
    }

    fn bind(self, transport: Type) -> io::Result<Socket> {
        let (socket, address) = match self {
            Self::At(address) => (Socket::new(Domain::for_address(address), transport, None)?, address),
            Self::Everywhere(port) => match Socket::new(Domain::IPV6, transport, None) {
                Ok(socket) => {
                    socket.set_only_v6(false)?;
                    (socket, (Ipv6Addr::UNSPECIFIED, port).into())
                }
                Err(_) => (Socket::new(Domain::IPV4, transport, None)?, (Ipv4Addr::UNSPECIFIED, port).into()),
            },
        };
        socket.set_reuse_address(transport == Type::STREAM)?;
        socket.set_nonblocking(true)?;
        socket.bind(&address.into())?;
        Ok(socket)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_taken_as_people_write_them() {
        for (text, meant) in [(":53", ":53"), ("53", ":53"), ("Localhost:53", "127.0.0.1:53"), ("[::1]:53", "[::1]:53")]
        {
            assert_eq!(text.parse::<ListenAddress>().unwrap().to_string(), meant);
        }
        assert!("127.0.0.1".parse::<ListenAddress>().is_err());
    }
}
