//! Holds the present binary to what each release stored and offered. docs/compatibility.md explains the parts.

mod command_line;
mod comparisons;
mod edge;
mod library;
mod manifests;
mod resources;
mod restored;
mod schema;
mod takeover;
