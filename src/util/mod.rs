//! Small general tools, which know nothing of Moorline's resources.

pub mod defaults;
pub mod dialer;
pub mod error;
pub mod files;
pub mod finding;
pub mod jitter;
pub mod keyed_limit;
pub mod multimap;
pub mod process;
pub mod proxy;
pub mod round_robin;
pub mod signals;
pub mod text;
pub mod tls;
