use proxyshift_model::Client;

/// A set of [`Client`]s.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Clients(u8);

impl Clients {
    pub const NONE: Clients = Clients(0);
    pub const POD: Clients = Clients(1);
    pub const HOST: Clients = Clients(2);
    pub const OUTSIDE: Clients = Clients(4);
    pub const ALL: Clients = Clients(7);

    pub const fn with(self, other: Clients) -> Clients {
        Clients(self.0 | other.0)
    }

    pub fn and(self, other: Clients) -> Clients {
        Clients(self.0 & other.0)
    }

    pub fn without(self, other: Clients) -> Clients {
        Clients(self.0 & !other.0)
    }

    pub fn has(self, client: Client) -> bool {
        self.0 & 1 << client as u8 != 0
    }

    pub fn when(holds: bool) -> Clients {
        if holds { Clients::ALL } else { Clients::NONE }
    }
}
