//! What holds for every loop.

mod settings;
