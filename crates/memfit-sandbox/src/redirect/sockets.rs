//! Puts Unix sockets in the job's view, and closes the network where no namespace can.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs;
use std::io;
use std::net::IpAddr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::PathBuf;

use super::calls::SocketCall;
use super::files::Request;
use super::view::{Origin, View};
use super::{Rewrite, Verdict, errno};
use crate::sys;

const LONGEST_ADDRESS: usize = size_of::<libc::sockaddr_storage>();
const LONGEST_SOCKET_PATH: usize = 107;
const UNIX_FAMILY: [u8; 2] = (libc::AF_UNIX as u16).to_ne_bytes();
/// The servers that tell a process its user's name.
const NAME_SERVICES: &[&str] = &["/run/nscd", "/run/nslcd", "/run/systemd/userdb", "/var/lib/sss"];

pub struct Sockets {
    closed: bool,
    /// Whether the job has no network namespace of its own.
    shares_network: bool,
    /// The inode numbers of the sockets on which the job serves.
    own: HashSet<u64>,
    shortened: usize,
}

impl Sockets {
    pub fn new(closed: bool, shares_network: bool) -> Self {
        Self { closed, shares_network, own: HashSet::new(), shortened: 0 }
    }

    pub fn judge(&mut self, request: &mut Request, call: SocketCall) -> io::Result<Verdict> {
        let Request { tracee, arguments, .. } = *request;
        let binds = matches!(call, SocketCall::Bind | SocketCall::Listen);
        if binds && let Ok(socket) = tracee.link(arguments[0] as i32).metadata() {
            self.own.insert(socket.ino());
        }
        let (position, pointer, length) = match call {
            SocketCall::Listen => return Ok(Verdict::Proceed),
            SocketCall::Bind => (Some(1), arguments[1], arguments[2]),
            SocketCall::Reach(position) => (Some(position), arguments[position], arguments[position + 1]),
            SocketCall::SendMessage => {
                let header = tracee.read(arguments[1], 16)?;
                let (words, _) = header.as_chunks();
                (None, u64::from_ne_bytes(words[0]), u64::from_ne_bytes(words[1]))
            }
        };
        let length = (length as u32 as usize).min(LONGEST_ADDRESS);
        if pointer == 0 || length <= UNIX_FAMILY.len() {
            return Ok(Verdict::Proceed);
        }
        let address = tracee.read(pointer, length)?;
        if let Some(path) = address.strip_prefix(&UNIX_FAMILY) {
            // An abstract name starts with a zero. It is no file, and belongs to the network's namespace.
            if path.starts_with(&[0]) {
                let is_refused = self.closed && self.shares_network && !binds && !self.has_own_abstract(path);
                return if is_refused { Err(errno(libc::ECONNREFUSED)) } else { Ok(Verdict::Proceed) };
            }
            let path = OsStr::from_bytes(path.split(|&byte| byte == 0).next().unwrap_or_default());
            return match position {
                Some(position) => self.redirect(request, path, position, binds),
                // A message's address cannot be rewritten, and is still checked.
                None => self.redirect(request, path, 0, binds).map(|_| Verdict::Proceed),
            };
        }
        if self.closed
            && self.shares_network
            && !binds
            && let Some((host, port)) = parse(&address)
        {
            let is_local = host.is_loopback() || host.is_unspecified();
            if !is_local && !sys::interface_addresses().contains(&host) {
                return Err(errno(libc::ENETUNREACH));
            } else if self.is_foreign(port) {
                return Err(errno(libc::ECONNREFUSED));
            }
        }
        Ok(Verdict::Proceed)
    }

    fn redirect(
        &mut self,
        request: &mut Request,
        path: &OsStr,
        position: usize,
        binds: bool,
    ) -> io::Result<Verdict> {
        let place = request.view.resolve(request.tracee, libc::AT_FDCWD, path, !binds)?;
        let binds_privately = binds && !request.is_written_directly(&place)?;
        let view = &mut *request.view;
        let mut host = place.host.clone();
        if binds && place.metadata.is_some() {
            return Err(errno(libc::EADDRINUSE));
        } else if binds_privately {
            let private = view.make_room(&place)?;
            host = self.shorten(view, private)?;
        } else if !view.is_shared(&host) && !host.starts_with(&view.upper) {
            place.existing()?;
            // A server outside the job, such as a container engine, would act on the real files.
            if self.closed && !NAME_SERVICES.iter().any(|service| host.starts_with(service)) {
                return Err(errno(libc::ECONNREFUSED));
            }
        }
        if host == place.seen && !place.diverted {
            return Ok(Verdict::Proceed);
        }
        let address = [&UNIX_FAMILY, host.as_os_str().as_bytes(), b"\0"].concat();
        Ok(Verdict::Rewrite(Rewrite {
            values: vec![(position + 1, address.len() as u64)],
            buffers: vec![(position, address)],
            ..Rewrite::default()
        }))
    }

    /// Puts a link at a private path that is too long for an address, to a short one to bind.
    fn shorten(&mut self, view: &mut View, private: PathBuf) -> io::Result<PathBuf> {
        if private.as_os_str().len() <= LONGEST_SOCKET_PATH {
            return Ok(private);
        }
        self.shortened += 1;
        let short = PathBuf::from(format!("/.socket-{}", self.shortened));
        view.node_mut(&short).origin = Some(Origin::Private);
        symlink(&short, private)?;
        Ok(view.private(&short))
    }

    fn has_own_abstract(&self, name: &[u8]) -> bool {
        // The kernel's table shows each zero as `@`.
        let shown: Vec<u8> = name.iter().map(|&byte| if byte == 0 { b'@' } else { byte }).collect();
        let table = fs::read("/proc/net/unix").unwrap_or_default();
        table
            .split(|&byte| byte == b'\n')
            .filter_map(|line| line.strip_suffix(&shown[..])?.strip_suffix(b" "))
            .any(|start| {
                let inode = start
                    .rsplit(|&byte| byte == b' ')
                    .next()
                    .and_then(|it| str::from_utf8(it).ok()?.parse().ok());
                inode.is_some_and(|inode| self.own.contains(&inode))
            })
    }

    /// Whether a server outside the job, and none inside it, has this port.
    fn is_foreign(&self, port: u16) -> bool {
        const LISTENING: &str = "0A";
        let suffix = format!(":{port:04X}");
        let mut servers = Vec::new();
        for table in ["tcp", "tcp6", "udp", "udp6"] {
            for line in fs::read_to_string(format!("/proc/net/{table}")).unwrap_or_default().lines() {
                let columns: Vec<_> = line.split_whitespace().collect();
                if let [_, local, _, state, _, _, _, _, _, inode, ..] = columns[..]
                    && local.ends_with(&suffix)
                    && (state == LISTENING || table.starts_with("udp"))
                {
                    servers.extend(inode.parse::<u64>());
                }
            }
        }
        !servers.is_empty() && !servers.iter().any(|inode| self.own.contains(inode))
    }
}

/// The host and port in an internet socket address.
fn parse(address: &[u8]) -> Option<(IpAddr, u16)> {
    let (family, rest) = address.split_first_chunk()?;
    let (port, rest) = rest.split_first_chunk()?;
    let host = match i32::from(u16::from_ne_bytes(*family)) {
        libc::AF_INET => IpAddr::from(*rest.first_chunk::<4>()?),
        libc::AF_INET6 => IpAddr::from(*rest.get(4..)?.first_chunk::<16>()?),
        _ => return None,
    };
    Some((host.to_canonical(), u16::from_be_bytes(*port)))
}
