//! What holds for every loop.

mod schemas;
mod settings;
mod startup;
