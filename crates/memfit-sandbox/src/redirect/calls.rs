//! Which system calls the tracer sees, what their arguments mean, and the filter that selects them.

use std::io;

#[allow(clippy::wildcard_imports)] // This file is a table of libc's constants.
use libc::*;

use super::tracee;

/// The positions of a path among the arguments, and of the folder that it is relative to.
#[derive(Clone, Copy)]
pub struct Name {
    pub folder: Option<usize>,
    pub path: usize,
}

/// Whether a final symbolic link is followed.
#[derive(Clone, Copy)]
pub enum Follow {
    Always,
    Never,
    /// Unless the argument at this position holds `AT_SYMLINK_NOFOLLOW`.
    ByFlags(usize),
}

#[derive(Clone, Copy)]
pub enum FileCall {
    Read(Name, Follow),
    /// Fills the buffer at a position, which has the modification time at an offset.
    Status(Name, Follow, usize, u64),
    ReadLink(Name),
    WorkingFolder,
    /// With the position of the flags, which `creat` lacks.
    Open(Name, Option<usize>),
    Create(Name),
    Change(Name, Follow),
    /// Changes the open file in the first argument, as the call of this number does by path.
    ChangeOpen(i64),
    Unlink,
    RemoveFolder,
    UnlinkAt,
    /// With the position of the flags, if there are any.
    Rename(Name, Name, Option<usize>),
    Link(Name, Name, Option<usize>),
}

#[derive(Clone, Copy)]
pub enum SocketCall {
    Bind,
    Listen,
    /// With the position of the address, which its length follows.
    Reach(usize),
    SendMessage,
}

#[derive(Clone, Copy)]
pub enum Call {
    File(FileCall),
    List,
    Socket(SocketCall),
}

const fn path(path: usize) -> Name {
    Name { folder: None, path }
}

const fn at(folder: usize) -> Name {
    Name { folder: Some(folder), path: folder + 1 }
}

const STAT_TIME: u64 = std::mem::offset_of!(stat, st_mtime) as u64;
const STATX_TIME: u64 = std::mem::offset_of!(statx, stx_mtime) as u64;
/// `file_setattr`, the newest call known here. Later ones could change files unseen.
const LAST_KNOWN: u32 = 469;
/// The `*xattrat` family and `file_setattr`.
const NEW_ATTRIBUTE_CALLS: [i64; 5] = [463, 464, 465, 466, 469];
/// Requests that change a file through a read-only descriptor: flags, version, extended flags.
const CHANGING_IOCTLS: [u32; 3] = [0x4008_6602, 0x4008_7602, 0x401c_5820];
const AUDIT_ARCH_X86_64: u32 = 0xc000_003e;

#[allow(non_upper_case_globals)]
pub fn describe(number: i64) -> Option<Call> {
    use FileCall::{Change, ChangeOpen, Create, Link, Open, Read, ReadLink, Rename, Status};
    use Follow::{Always, ByFlags, Never};
    Some(Call::File(match number {
        SYS_open => Open(path(0), Some(1)),
        SYS_openat => Open(at(0), Some(2)),
        SYS_creat => Open(path(0), None),
        SYS_stat => Status(path(0), Always, 1, STAT_TIME),
        SYS_lstat => Status(path(0), Never, 1, STAT_TIME),
        SYS_newfstatat => Status(at(0), ByFlags(3), 2, STAT_TIME),
        SYS_statx => Status(at(0), ByFlags(2), 4, STATX_TIME),
        SYS_access | SYS_chdir | SYS_execve | SYS_statfs | SYS_getxattr | SYS_listxattr => {
            Read(path(0), Always)
        }
        SYS_lgetxattr | SYS_llistxattr => Read(path(0), Never),
        SYS_faccessat => Read(at(0), Always),
        SYS_faccessat2 => Read(at(0), ByFlags(3)),
        SYS_execveat => Read(at(0), ByFlags(4)),
        SYS_inotify_add_watch => Read(path(1), Always),
        SYS_readlink => ReadLink(path(0)),
        SYS_readlinkat => ReadLink(at(0)),
        SYS_getcwd => FileCall::WorkingFolder,
        SYS_mkdir | SYS_mknod => Create(path(0)),
        SYS_mkdirat | SYS_mknodat => Create(at(0)),
        SYS_symlink => Create(path(1)),
        SYS_symlinkat => Create(at(1)),
        SYS_chmod | SYS_chown | SYS_utime | SYS_utimes | SYS_truncate | SYS_setxattr | SYS_removexattr => {
            Change(path(0), Always)
        }
        SYS_lchown | SYS_lsetxattr | SYS_lremovexattr => Change(path(0), Never),
        SYS_fchmodat | SYS_futimesat => Change(at(0), Always),
        SYS_fchmodat2 | SYS_utimensat => Change(at(0), ByFlags(3)),
        SYS_fchownat => Change(at(0), ByFlags(4)),
        SYS_fchmod => ChangeOpen(SYS_chmod),
        SYS_fchown => ChangeOpen(SYS_chown),
        SYS_fsetxattr => ChangeOpen(SYS_setxattr),
        SYS_fremovexattr => ChangeOpen(SYS_removexattr),
        SYS_unlink => FileCall::Unlink,
        SYS_rmdir => FileCall::RemoveFolder,
        SYS_unlinkat => FileCall::UnlinkAt,
        SYS_rename => Rename(path(0), path(1), None),
        SYS_renameat => Rename(at(0), at(2), None),
        SYS_renameat2 => Rename(at(0), at(2), Some(4)),
        SYS_link => Link(path(0), path(1), None),
        SYS_linkat => Link(at(0), at(2), Some(4)),
        SYS_getdents64 => return Some(Call::List),
        SYS_bind => return Some(Call::Socket(SocketCall::Bind)),
        SYS_listen => return Some(Call::Socket(SocketCall::Listen)),
        SYS_connect => return Some(Call::Socket(SocketCall::Reach(1))),
        SYS_sendto => return Some(Call::Socket(SocketCall::Reach(4))),
        SYS_sendmsg | SYS_sendmmsg => return Some(Call::Socket(SocketCall::SendMessage)),
        _ => return None,
    }))
}

/// Makes the calls above stop for the tracer, and refuses those that would get around it.
pub fn install_filter() -> io::Result<()> {
    let step = |code: u32, k, jt, jf| sock_filter { code: code as u16, jt, jf, k };
    let load = |offset: usize| step(BPF_LD | BPF_W | BPF_ABS, offset as u32, 0, 0);
    let argument = |position: usize| std::mem::offset_of!(seccomp_data, args) + 8 * position;
    let jump = |test, value, yes, no| step(BPF_JMP | test | BPF_K, value, yes, no);
    let finish = |action| step(BPF_RET | BPF_K, action, 0, 0);
    let refuse = |errno: i32| finish(SECCOMP_RET_ERRNO | errno as u32);
    let (allow, trace) = (finish(SECCOMP_RET_ALLOW), finish(SECCOMP_RET_TRACE));

    let mut program = vec![
        load(std::mem::offset_of!(seccomp_data, arch)),
        jump(BPF_JEQ, AUDIT_ARCH_X86_64, 0, 2),
        load(std::mem::offset_of!(seccomp_data, nr)),
        jump(BPF_JGT, LAST_KNOWN, 0, 1),
        refuse(ENOSYS),
    ];
    let mut on = |number: i64, steps: &[sock_filter]| {
        program.push(jump(BPF_JEQ, number as u32, 0, steps.len() as u8));
        program.extend(steps);
    };
    // The most frequent calls name no file in their usual form: `fstat`, and `send`.
    for (number, flags) in [(SYS_newfstatat, 3), (SYS_statx, 2)] {
        on(number, &[load(argument(flags)), jump(BPF_JSET, AT_EMPTY_PATH as u32, 0, 1), allow, trace]);
    }
    on(SYS_sendto, &[load(argument(5)), jump(BPF_JEQ, 0, 0, 1), allow, trace]);
    let changing = CHANGING_IOCTLS.map(|request| [jump(BPF_JEQ, request, 0, 1), refuse(ENOTTY)]);
    on(SYS_ioctl, &[&[load(argument(1))], changing.as_flattened(), &[allow]].concat());
    // Libraries fall back to the classic calls when these are missing.
    for number in [SYS_openat2, SYS_io_uring_setup].into_iter().chain(NEW_ATTRIBUTE_CALLS) {
        on(number, &[refuse(ENOSYS)]);
    }
    on(SYS_open_by_handle_at, &[refuse(EPERM)]);
    for number in (0..=i64::from(LAST_KNOWN)).filter(|&number| describe(number).is_some()) {
        on(number, &[trace]);
    }
    program.push(allow);
    tracee::filter_calls(&program)
}
