//! How an edge node tells the other nodes of its site where and how to recognise it.

use serde::{Deserialize, Serialize};

/// The annotation that the edge daemon sets on its own Node. Its value is an [`Announcement`] in JSON.
pub const ANNOTATION: &str = "moorline.dev/site-link";
const VERSION: u32 = 1;
const MAX_BYTES: usize = 512;

/// The field names are a stored format.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Announcement {
    version: u32,
    /// The SHA-256 digest of the certificate that the node presents to its neighbours, in base64.
    pub fingerprint: String,
    pub port: u16,
}

impl Announcement {
    pub fn new(fingerprint: String, port: u16) -> Self {
        Self { version: VERSION, fingerprint, port }
    }

    /// `None` if the text is malformed, or of a version that this release does not know.
    pub fn parse(text: &str) -> Option<Self> {
        let announcement: Self = serde_json::from_str(text).ok().filter(|_| text.len() <= MAX_BYTES)?;
        (announcement.version == VERSION).then_some(announcement)
    }
}
