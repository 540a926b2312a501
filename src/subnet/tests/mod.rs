mod cases;
mod connected;
mod properties;
mod world;
