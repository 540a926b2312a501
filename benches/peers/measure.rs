//! Readings, and the table that they go into.

use std::{
    fs,
    time::{Duration, Instant},
};

use support::process::Process;

#[derive(Default)]
pub struct Table(Vec<String>);

impl Table {
    pub fn row(&mut self, measure: &str, moorline: String, peer: String) {
        self.0.push(format!("| {measure} | {moorline} | {peer} |"));
        eprintln!("{}", self.0[self.0.len() - 1]);
    }

    pub fn print(&self) {
        println!("\n| Measure | Moorline | Peer |\n|---|---|---|\n{}", self.0.join("\n"));
    }
}

fn status_kib(pid: u32, field: &str) -> f64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    status.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().next()?.parse().ok()).unwrap()
}

pub fn resident_kib(process: &Process) -> f64 {
    status_kib(process.id(), "VmRSS:")
}

/// The most memory that has been resident, the program's own pages included.
pub fn peak_kib(process: &Process) -> f64 {
    status_kib(process.id(), "VmHWM:")
}

pub fn own_peak_kib() -> f64 {
    status_kib(std::process::id(), "VmHWM:")
}

pub fn peak(process: &Process) -> String {
    mib(peak_kib(process))
}

pub fn mib(kib: f64) -> String {
    format!("{:.1} MiB", kib / 1024.0)
}

/// Of the threads that are alive, which for Moorline are all that matter.
pub fn cpu_time(process: &Process) -> Duration {
    let threads = fs::read_dir(format!("/proc/{}/task", process.id())).unwrap().flatten();
    let nanoseconds = |stat: String| stat.split(' ').next()?.parse::<u64>().ok();
    Duration::from_nanos(
        threads.filter_map(|thread| nanoseconds(fs::read_to_string(thread.path().join("schedstat")).ok()?)).sum(),
    )
}

pub fn seconds(time: Duration) -> String {
    format!("{:.2} s", time.as_secs_f64())
}

pub fn milliseconds(time: Duration) -> String {
    format!("{:.1} ms", time.as_secs_f64() * 1000.0)
}

pub fn kib(bytes: u64) -> String {
    format!("{:.1} KiB", bytes as f64 / 1024.0)
}

pub fn median(mut times: Vec<Duration>) -> Duration {
    times.sort();
    times[times.len() / 2]
}

/// The time from `started` until `holds`, which is asked at a steady pace.
#[track_caller]
pub fn time_until(started: Instant, every: Duration, mut holds: impl FnMut() -> bool) -> Duration {
    while !holds() {
        assert!(started.elapsed() < Duration::from_secs(300), "gave up waiting");
        std::thread::sleep(every);
    }
    started.elapsed()
}

/// Waits until a counter has stood still for two seconds, and returns it.
pub fn when_still<T: PartialEq>(mut read: impl FnMut() -> T) -> T {
    let mut last = read();
    loop {
        std::thread::sleep(Duration::from_secs(2));
        if std::mem::replace(&mut last, read()) == last {
            return last;
        }
    }
}
