//! Hands the cluster's news to the keeper. News that waits is merged, so it never piles up.

use std::{net::IpAddr, sync::Arc};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::wanted::{Local, Macs, Peer, PeerChanges};

/// What this node's annotations say, which peers may be using.
#[derive(Default)]
pub struct Announced {
    pub macs: Macs,
    pub addresses: Vec<IpAddr>,
}

#[derive(Default)]
pub struct News {
    pub local: Option<Local>,
    pub announced: Announced,
    pub peers: PeerChanges,
}

#[derive(Default)]
pub struct Inbox {
    news: Mutex<News>,
    opened: Mutex<bool>,
    arrived: Notify,
}

impl Inbox {
    pub fn post_peer(&self, name: Arc<str>, peer: Option<Arc<Peer>>) {
        self.news.lock().peers.insert(name, peer);
        self.arrived.notify_one();
    }

    /// Post every peer before the first call, which lets the keeper take the news.
    pub fn post_local(&self, local: Option<Local>, announced: Announced) {
        let mut news = self.news.lock();
        news.local = local.or(news.local.take());
        news.announced = announced;
        *self.opened.lock() = true;
        self.arrived.notify_one();
    }

    /// The first news holds every peer, and later news those that have changed.
    pub fn take(&self) -> Option<News> {
        let mut news = self.news.lock();
        self.opened.lock().then(|| std::mem::take(&mut *news))
    }

    pub async fn arrival(&self) {
        self.arrived.notified().await;
    }
}
