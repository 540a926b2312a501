//! What holds for every loop.

mod resources;
mod rest;
mod schemas;
mod settings;
mod startup;
