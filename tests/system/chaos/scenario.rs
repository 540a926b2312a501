//! What a seed runs with. Consecutive seeds go through the choices at different rates, and so mix them.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Backend {
    Vxlan,
    HostGw,
    Wireguard,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Family {
    V4,
    V6,
}

/// What hosts the zone example.com.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ZoneHostKind {
    Bind,
    Knot,
    PowerDns,
    Route53,
    Cloudflare,
    Webhook,
}

/// What happens once the system has settled after the random faults.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Finale {
    Takeovers,
    EtcdRestore,
    DeletedCrds,
    SilentBreakage,
}

#[derive(Clone, Copy, Debug)]
pub struct Scenario {
    pub backend: Backend,
    pub families: &'static [Family],
    pub zone_host: ZoneHostKind,
    pub finale: Finale,
    /// Two machines are behind routers with symmetric NAT, so the third or the hub must relay between them.
    pub has_nat: bool,
    pub has_clock_jumps: bool,
    /// Every process starts as the previous release, and is upgraded amid the faults.
    pub upgrades: bool,
}

impl Scenario {
    pub fn of(seed: u64) -> Self {
        use {Family::*, ZoneHostKind::*};
        fn pick<T: Copy>(turn: u64, choices: &[T]) -> T {
            choices[turn as usize % choices.len()]
        }
        let turn = seed.saturating_sub(1);
        let backend = pick(turn, &[Backend::Vxlan, Backend::HostGw, Backend::Wireguard]);
        let families: &[Family] = pick(turn / 3, &[&[V4], &[V4, V6], &[V6]]);
        let finale = pick(turn, &[Finale::Takeovers, Finale::EtcdRestore, Finale::DeletedCrds, Finale::SilentBreakage]);
        let upgrades = backend != Backend::Wireguard && seed.is_multiple_of(5);
        Self {
            backend,
            families,
            zone_host: if upgrades {
                // Those that the previous release supports.
                pick(seed / 5, &[Knot, Bind, Route53])
            } else {
                // Seven entries, so that each host meets each backend and each finale.
                pick(turn, &[Bind, Knot, Route53, Cloudflare, Webhook, PowerDns, Bind])
            },
            finale,
            // The relay would heal the silent breakage.
            has_nat: backend == Backend::Wireguard && families == [V4] && finale != Finale::SilentBreakage,
            has_clock_jumps: seed.is_multiple_of(2),
            upgrades,
        }
    }
}

impl Backend {
    pub fn name(self) -> &'static str {
        match self {
            Self::Vxlan => "vxlan",
            Self::HostGw => "host-gw",
            Self::Wireguard => "wireguard",
        }
    }
}

impl Family {
    pub fn pick<T>(self, v4: T, v6: T) -> T {
        if self == Self::V4 { v4 } else { v6 }
    }

    pub fn pod_range(self) -> &'static str {
        self.pick("10.244.0.0/20", "fd00:244::/60")
    }

    /// The names of flannel's annotations with a node's address and its backend's data.
    pub fn annotations(self) -> [&'static str; 2] {
        self.pick(["public-ip", "backend-data"], ["public-ipv6", "backend-v6-data"])
    }

    pub fn vxlan_device(self) -> &'static str {
        self.pick("flannel.1", "flannel-v6.1")
    }
}
