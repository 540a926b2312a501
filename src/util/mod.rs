//! Small tools that know nothing of Kubernetes or of Moorline's resources.

pub mod dialer;
pub mod error;
pub mod files;
pub mod jitter;
pub mod multimap;
pub mod proxy;
pub mod round_robin;
pub mod text;
pub mod tls;
