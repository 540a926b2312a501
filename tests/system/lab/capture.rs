//! Records every packet on the lab's bridge, which stands for the Internet.

use std::{
    net::UdpSocket,
    path::{Path, PathBuf},
};

use support::{process::Process, programs, wait};

use super::{BRIDGE, IPV4, output_of};

/// What pods send, so that a capture can look for it.
pub const SECRET: &[u8] = b"card 4111 1111!!";
const LAST_PACKET: &[u8] = b"the end of the capture";

pub struct Capture {
    _tcpdump: Process,
    file: PathBuf,
}

impl Capture {
    pub fn start(folder: &Path) -> Self {
        let file = folder.join(format!("capture-{}.pcap", fastrand::u32(..)));
        let mut command = programs::command("tcpdump");
        command
            .args(["-i", BRIDGE, "-Z", "root", "-U", "--immediate-mode", "-B", "65536", "-s", "512", "-w"])
            .arg(&file);
        let tcpdump = Process::start("tcpdump", folder, &mut command);
        tcpdump.wait_for_log("listening on");
        Self { _tcpdump: tcpdump, file }
    }

    /// The packets so far that have a pod's address in their outer header, or [`SECRET`] anywhere.
    pub fn clear_text(&self) -> Vec<String> {
        // Finding this packet shows that the capture works, and has everything before it.
        let socket = UdpSocket::bind((IPV4, 0)).unwrap();
        socket.set_broadcast(true).unwrap();
        let last = [LAST_PACKET, &fastrand::u64(..).to_be_bytes()].concat();
        let contains =
            |text: &[u8]| std::fs::read(&self.file).unwrap().windows(text.len()).any(|window| window == text);
        wait::until("the end of the capture", || socket.send_to(&last, "192.0.2.255:9").is_ok() && contains(&last));
        let mut read = programs::command("tcpdump");
        read.args(["-n", "-c", "5", "-r"]).arg(&self.file).arg("net 10.244.0.0/16 or net fd00:244::/32");
        let headers = wait::until_ok("a capture that ends with a whole packet", || output_of(&mut read));
        headers.lines().map(String::from).chain(contains(SECRET).then(|| "a pod's data".into())).collect()
    }
}
