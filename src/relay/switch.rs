//! Knows over which connection each node is reached, and forwards packets.
//!
//! The replicas form a star around the leader. Each tells the leader which nodes it has, and sends it the packets for
//! all others. So a packet crosses at most three replicas, and can never loop.

use std::{collections::HashMap, sync::Arc};

use super::{outbox::Outbox, protocol::Frame};
use crate::wellknown::wireguard::NodeId;

/// The other end of a connection.
#[derive(Clone, Copy, PartialEq)]
pub enum Peer {
    Node(NodeId),
    /// A replica that takes this one for the leader.
    Follower,
    Leader,
}

#[derive(Clone, Copy, Debug, PartialEq, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Outcome {
    Forwarded,
    QueueFull,
    NotConnected,
}

#[derive(Default)]
pub struct Switch {
    local: HashMap<NodeId, Arc<Outbox>>,
    /// The followers' nodes, each with the outbox of its follower.
    remote: HashMap<NodeId, Arc<Outbox>>,
    leader: Option<Arc<Outbox>>,
}

impl Switch {
    pub fn local_count(&self) -> usize {
        self.local.len()
    }

    pub fn attach(&mut self, peer: Peer, outbox: &Arc<Outbox>) {
        match peer {
            Peer::Node(node) => {
                self.disconnect(node, outbox);
                self.local.insert(node, outbox.clone());
                self.tell_leader(Frame::Arrived(node));
            }
            Peer::Follower => {}
            Peer::Leader => {
                self.leader = Some(outbox.clone());
                self.local.keys().for_each(|node| self.tell_leader(Frame::Arrived(*node)));
            }
        }
    }

    pub fn detach(&mut self, peer: Peer, outbox: &Arc<Outbox>) {
        let is_same = |other: &Arc<Outbox>| Arc::ptr_eq(other, outbox);
        match peer {
            Peer::Node(node) if self.local.get(&node).is_some_and(is_same) => self.close_local(node),
            Peer::Node(_) => {}
            Peer::Follower => self.remote.retain(|_, follower| !is_same(follower)),
            Peer::Leader => _ = self.leader.take_if(|leader| is_same(leader)),
        }
    }

    /// Handles a frame that came from `peer`, whose own outbox is `back`. Returns what became of a packet.
    pub fn handle(&mut self, peer: Peer, back: &Arc<Outbox>, frame: Frame) -> Option<Outcome> {
        match (frame, peer) {
            // A node may speak only for itself.
            (Frame::Packet { from, .. }, Peer::Node(node)) if from != node => back.closed.cancel(),
            (Frame::Packet { to, .. }, _) => {
                return Some(match self.next_hop(peer, to).filter(|next| !Arc::ptr_eq(next, back)) {
                    Some(next) if next.push(frame) => Outcome::Forwarded,
                    Some(_) => Outcome::QueueFull,
                    None => Outcome::NotConnected,
                });
            }
            (Frame::Ping, _) => _ = back.push(Frame::Pong),
            (Frame::Arrived(node), Peer::Follower) => {
                self.disconnect(node, back);
                self.remote.insert(node, back.clone());
            }
            (Frame::Left(node), Peer::Follower) if self.remote.get(&node).is_some_and(|at| Arc::ptr_eq(at, back)) => {
                self.remote.remove(&node);
            }
            (Frame::Left(node), Peer::Leader) => self.close_local(node),
            _ => {}
        }
        None
    }

    fn next_hop(&self, source: Peer, to: NodeId) -> Option<&Arc<Outbox>> {
        let local = self.local.get(&to);
        match source {
            Peer::Node(_) => local.or_else(|| self.remote.get(&to)).or(self.leader.as_ref()),
            Peer::Follower => local.or_else(|| self.remote.get(&to)),
            Peer::Leader => local,
        }
    }

    /// Ends a node's earlier connection, wherever it is. After a router's restart it may linger, and swallow packets.
    fn disconnect(&mut self, node: NodeId, successor: &Arc<Outbox>) {
        self.close_local(node);
        if let Some(follower) = self.remote.remove(&node).filter(|follower| !Arc::ptr_eq(follower, successor)) {
            follower.push(Frame::Left(node));
        }
    }

    pub fn close_local(&mut self, node: NodeId) {
        if let Some(outbox) = self.local.remove(&node) {
            outbox.closed.cancel();
            self.tell_leader(Frame::Left(node));
        }
    }

    pub fn close_all_local(&mut self) {
        self.local.values().for_each(|outbox| outbox.closed.cancel());
    }

    fn tell_leader(&self, frame: Frame) {
        if let Some(leader) = &self.leader {
            leader.push(frame);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Outcome::*, *};
    use crate::relay::outbox::{NODE_BYTES, Total};

    const A: NodeId = NodeId([1; 12]);
    const B: NodeId = NodeId([2; 12]);
    const A_TO_B: Frame = Frame::Packet { from: A, to: B, packet: b"x" };

    fn attach(switch: &mut Switch, peer: Peer) -> Arc<Outbox> {
        let outbox = Outbox::new(NODE_BYTES, Total::default());
        switch.attach(peer, &outbox);
        outbox
    }

    #[test]
    fn a_node_that_speaks_for_another_is_disconnected() {
        let mut switch = Switch::default();
        let (b, forger) = (attach(&mut switch, Peer::Node(B)), attach(&mut switch, Peer::Node(NodeId([3; 12]))));
        assert_eq!(switch.handle(Peer::Node(NodeId([3; 12])), &forger, A_TO_B), None);
        switch.handle(Peer::Node(NodeId([3; 12])), &forger, Frame::Arrived(B));
        assert!(forger.closed.is_cancelled() && !b.closed.is_cancelled());
    }

    #[test]
    fn only_a_nodes_own_packets_go_to_the_leader() {
        let mut switch = Switch::default();
        for (peer, outcome) in
            [(Peer::Leader, NotConnected), (Peer::Follower, NotConnected), (Peer::Node(A), Forwarded)]
        {
            let outbox = attach(&mut switch, peer);
            assert_eq!(switch.handle(peer, &outbox, A_TO_B), Some(outcome));
        }
    }

    #[test]
    fn a_node_is_reached_where_it_connected_last() {
        let mut switch = Switch::default();
        let [a, old, follower] = [Peer::Node(A), Peer::Node(B), Peer::Follower].map(|peer| attach(&mut switch, peer));
        switch.handle(Peer::Follower, &follower, Frame::Arrived(B));
        assert!(old.closed.is_cancelled());
        switch.detach(Peer::Node(B), &old);
        assert_eq!(switch.handle(Peer::Node(A), &a, A_TO_B), Some(Forwarded));
        switch.detach(Peer::Follower, &follower);
        assert_eq!(switch.handle(Peer::Node(A), &a, A_TO_B), Some(NotConnected));
    }
}
