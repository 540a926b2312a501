//! Small general tools, which know nothing of Moorline's resources.

pub mod dialer;
pub mod error;
pub mod files;
pub mod jitter;
pub mod keyed_limit;
pub mod multimap;
pub mod process;
pub mod proxy;
pub mod round_robin;
pub mod text;
pub mod tls;
