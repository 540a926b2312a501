//! Hands the cluster's news to the keeper. News that waits is merged, so it never piles up.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::wanted::{Local, Macs, Peer, PeerChanges};

#[derive(Default)]
pub struct News {
    pub local: Option<Local>,
    /// The tunnel MACs in this node's annotations, which peers may be using.
    pub announced_macs: Macs,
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
    pub fn post_local(&self, local: Option<Local>, announced_macs: Macs) {
        let mut news = self.news.lock();
        news.local = local.or(news.local.take());
        news.announced_macs = announced_macs;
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
