mod expiry;
mod full_disk;
mod reboot;
mod shop;
