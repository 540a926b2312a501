#![allow(dead_code, reason = "helpers of which each test takes a few")]

mod client;
mod copy;
mod site;
