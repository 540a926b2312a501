//! A pod on each machine, which keeps sending a secret to the whole pod network.

use std::net::{IpAddr, UdpSocket};

use ipnet::IpNet;

use super::stage::Stage;
use crate::{
    lab::{Lab, SECRET},
    network::{agent::Agent, pod::Pod},
};

struct Sender {
    /// The pod's namespace lasts as long as this does.
    _pod: Pod,
    sockets: Vec<UdpSocket>,
    /// How often the machine had rebooted when the pod was plugged in. A reboot unplugs it.
    boots: u32,
}

pub struct Traffic<'a> {
    lab: &'a Lab,
    senders: Vec<Option<Sender>>,
}

impl<'a> Traffic<'a> {
    pub fn new(lab: &'a Lab, stage: &Stage) -> Self {
        Self { lab, senders: stage.agents.iter().map(|_| None).collect() }
    }

    /// Each pod sends one datagram to every subnet of the pool, whether or not a node has it.
    pub fn send(&mut self, stage: &Stage) {
        let ranges = stage
            .scenario
            .families
            .iter()
            .map(|family| (family.pod_range().parse::<IpNet>().unwrap(), family.pick(24, 64)));
        let subnets: Vec<_> = ranges.flat_map(|(range, length)| range.subnets(length).unwrap()).collect();
        for ((sender, agent), boots) in self.senders.iter_mut().zip(&stage.agents).zip(stage.boots) {
            sender.take_if(|sender| sender.boots != boots);
            // A kubelet too starts no pod until the agent has set the network up.
            if sender.is_none() && is_set_up(agent) {
                let pod = Pod::plug_in(self.lab, &agent.machine, &agent.disk);
                let any = |address: &IpAddr| if address.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" };
                let sockets: Vec<_> =
                    pod.addresses.iter().map(|own| pod.enter(|| UdpSocket::bind(any(own))).unwrap()).collect();
                sockets.iter().for_each(|socket| socket.set_nonblocking(true).unwrap());
                *sender = Some(Sender { _pod: pod, sockets, boots });
            }
            for (socket, subnet) in sender
                .iter()
                .flat_map(|each| &each.sockets)
                .flat_map(|socket| subnets.iter().map(move |subnet| (socket, subnet)))
            {
                // It fails for the other family, and while the network is broken.
                let _ = socket.send_to(SECRET, (subnet.hosts().nth(2).unwrap(), 9));
            }
        }
    }

    /// Starts a new pod on each machine, and has each reach the next with full-size packets.
    pub fn assert_flows(&self, stage: &Stage) {
        let pods: Vec<_> =
            stage.agents.iter().map(|agent| Pod::plug_in(self.lab, &agent.machine, &agent.disk)).collect();
        pods.iter().zip(pods.iter().cycle().skip(1)).for_each(|(pod, next)| pod.assert_reaches(next));
    }
}

fn is_set_up(agent: &Agent) -> bool {
    agent.disk.cni_list().exists() && agent.machine.try_run("nft list table inet moorline").is_ok()
}
