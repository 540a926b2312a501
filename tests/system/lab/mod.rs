//! A network of its own for each test: a bridge for the control plane, and machines plugged into it.
//!
//! ```text
//!   test, API server, operator         192.0.2.1   2001:db8::1
//!   ------------+------------ lab0 ------------+------------
//!        first machine, eth0            second machine, eth0
//!     192.0.2.11  2001:db8::11       192.0.2.12  2001:db8::12
//! ```

mod capture;
mod isolation;
mod machine;
mod namespace;
mod router;

use std::{
    net::{Ipv4Addr, Ipv6Addr},
    process::Command,
    sync::atomic::{AtomicU8, Ordering},
};

pub use capture::{Capture, SECRET};
#[allow(unused_imports, reason = "the demo uses it")]
pub use isolation::is_inside;
pub use machine::{Machine, UPLINK};
pub use namespace::Namespace;
pub use router::{Nat, Router};
use support::{cluster::Cluster, control_plane::Options, programs};

pub const BRIDGE: &str = "lab0";
/// The bridge's addresses, which are also each machine's default gateways.
pub const IPV4: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
pub const IPV6: Ipv6Addr = Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1);

/// Only [`run`] creates a `Lab`, so code that has one cannot touch the real machine's network.
pub struct Lab {
    machines: AtomicU8,
}

/// Runs the calling test again in new network, mount and process namespaces with an empty `/run`, and
/// there calls `test`. A test must do nothing outside this call. Without root the test is skipped.
#[track_caller]
pub fn run(test: impl FnOnce(&Lab)) {
    isolation::isolated(|| {
        let lab = Lab { machines: AtomicU8::new(0) };
        lab.run("ip link set lo up");
        // A bridge with no MAC of its own would change it as machines come and go.
        lab.run(&format!("ip link add {BRIDGE} address 02:00:00:00:00:01 up type bridge mcast_snooping 0"));
        lab.run(&format!("ip address add {IPV4}/24 dev {BRIDGE}"));
        lab.run(&format!("ip address add {IPV6}/64 dev {BRIDGE} nodad"));
        test(&lab);
    });
}

impl Lab {
    /// For a control plane that the machines can reach.
    pub fn options(&self) -> Options {
        Options { ip: IPV4.into(), ..Options::default() }
    }

    /// Like `Cluster::start`, on the bridge.
    pub fn cluster(&self) -> Cluster {
        let cluster = Cluster::bare(&self.options());
        cluster.install();
        cluster
    }

    /// Plugs in a new machine. The first has the addresses that end in 11, the next those in 12.
    pub fn machine(&self, name: &str) -> Machine {
        Machine::new(name, 11 + self.machines.fetch_add(1, Ordering::Relaxed))
    }

    /// An empty namespace, such as a pod's.
    pub fn namespace(&self, name: &str) -> Namespace {
        Namespace::new(name)
    }

    /// Runs a command line, split at spaces, on the bridge's side, and gives its output.
    #[track_caller]
    pub fn run(&self, line: &str) -> String {
        run_line(line)
    }
}

#[track_caller]
fn run_line(line: &str) -> String {
    try_line(programs::command, line).unwrap_or_else(|error| panic!("{line}: {error}"))
}

fn try_line(command: impl FnOnce(&str) -> Command, line: &str) -> Result<String, String> {
    let mut words = line.split_whitespace();
    output_of(command(words.next().unwrap()).args(words))
}

/// Returns a command's stdout, or its stderr and stdout if it fails.
pub fn output_of(command: &mut Command) -> Result<String, String> {
    let output = command.output().unwrap();
    let [out, error] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    if output.status.success() { Ok(out) } else { Err(error + &out) }
}

#[test]
fn a_dropped_uplink_outlasts_a_reboot() {
    run(|lab| {
        let (first, second) = (lab.machine("first"), lab.machine("second"));
        let reaches = |to: std::net::IpAddr| first.try_run(&format!("ping -c 1 -W 2 {to}")).is_ok();
        for to in [IPV4.into(), IPV6.into(), second.ipv4.into(), second.ipv6.into()] {
            support::wait::until(&format!("an answer from {to}"), || reaches(to));
        }

        first.drop_uplink();
        assert!(!reaches(IPV4.into()));
        assert!(first.run(&format!("ip link show {UPLINK}")).contains("LOWER_UP"));

        first.run("ip link add leftover type bridge");
        let mut sleeper = first.command("sleep").arg("600").spawn().unwrap();
        support::wait::until("the sleeper to be inside", || !first.processes().is_empty());
        first.reboot();
        assert!(!sleeper.wait().unwrap().success());
        assert!(first.try_run("ip link show leftover").is_err());
        assert!(!reaches(IPV4.into()), "a reboot does not restore the uplink");

        first.restore_uplink();
        support::wait::until("the uplink", || reaches(IPV4.into()));
        assert!(first.enter(|| std::net::UdpSocket::bind((first.ipv4, 0))).is_ok());
    });
}
