//! What a job needs to find itself while the network is closed.

use std::fs;

pub const HOSTS: &str = "/etc/hosts";

/// The machine's hosts file, with its own name on the loopback address: the job cannot reach the
/// machine's real address or its name server.
pub fn hosts_file() -> Vec<u8> {
    let system = rustix::system::uname();
    let name = system.nodename().to_string_lossy();
    let real = fs::read(HOSTS).unwrap_or_default();
    let mut hosts = format!("127.0.0.1 localhost\n127.0.0.1 {name}\n");
    for line in String::from_utf8_lossy(&real).lines() {
        let mut words = line.split_whitespace();
        if words.clone().any(|word| word == name) && !line.starts_with('#') {
            words.next();
            hosts.extend(["127.0.0.1 ", &words.collect::<Vec<_>>().join(" "), "\n"]);
        } else {
            hosts.extend([line, "\n"]);
        }
    }
    hosts.into_bytes()
}
