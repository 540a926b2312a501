//! A bearer token that is kept in a file. kube would send the file's final newline as part of the token.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use http::HeaderValue;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::util::error::Error;

/// A kubelet replaces a pod's token at least two minutes before it expires.
const REREAD_AFTER: Duration = Duration::from_secs(50);

pub struct TokenFile {
    path: PathBuf,
    last_read: Mutex<(Instant, HeaderValue)>,
}

impl TokenFile {
    pub fn open(path: PathBuf) -> Result<Self, Error> {
        Ok(Self { last_read: Mutex::new((Instant::now(), read(&path)?)), path })
    }

    /// The value for `Authorization`. While the file cannot be read, the last token is used.
    pub fn header(&self) -> HeaderValue {
        let (read_at, header) = &mut *self.last_read.lock();
        if read_at.elapsed() > REREAD_AFTER {
            *read_at = Instant::now();
            if let Ok(newer) = read(&self.path) {
                *header = newer;
            }
        }
        header.clone()
    }
}

fn read(path: &Path) -> Result<HeaderValue, Error> {
    let name = path.display();
    let token = std::fs::read_to_string(path).map_err(|error| format!("cannot read the tokenFile {name}: {error}"))?;
    let mut header = HeaderValue::try_from(format!("Bearer {}", token.trim()))
        .map_err(|_| format!("the tokenFile {name} holds a character that HTTP does not allow"))?;
    header.set_sensitive(true);
    Ok(header)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_rotated_token_is_picked_up_and_a_removed_one_is_kept() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "first\n").unwrap();
        let token = TokenFile::open(file.path().into()).unwrap();
        std::fs::write(&file, "second\n").unwrap();
        assert_eq!(token.header(), "Bearer first");
        tokio::time::advance(REREAD_AFTER * 2).await;
        assert_eq!(token.header(), "Bearer second");
        drop(file);
        tokio::time::advance(REREAD_AFTER * 2).await;
        assert_eq!(token.header(), "Bearer second");
    }
}
