//! Limits the costly work that a single datagram can cause. Each kind of sender has its own share, so that a flood from
//! strangers cannot keep known peers from renewing their sessions.

use std::{collections::HashSet, net::SocketAddr};

/// A key agreement takes about 50 µs, so each share is at most a tenth of the thread's time.
const PER_TICK: usize = 400;

#[derive(Clone, Copy)]
pub enum Share {
    Strangers,
    /// Senders at an address from which something authentic has come.
    Peers,
}

/// What has been spent since the last tick.
#[derive(Default)]
pub struct Budget {
    spent: [usize; 2],
    answered: HashSet<SocketAddr>,
}

impl Budget {
    pub fn spend(&mut self, share: Share) -> bool {
        let spent = &mut self.spent[share as usize];
        *spent += 1;
        *spent <= PER_TICK
    }

    /// For the datagrams of a lost session, which come by the thousand and need one answer.
    pub fn is_first_from(&mut self, remote: SocketAddr) -> bool {
        self.answered.len() < PER_TICK && self.answered.insert(remote)
    }
}
