//! The ledger among damaged files, other users and racing threads, and a job's accounts.

use std::fs::{self, File, Permissions};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, SystemTime};
use std::{env, thread};

use memfit_ledger::{Entry, Ledger, Member, Patience, Record, Refused, Share, State, Terms};

const TOTAL: u64 = 100;
const CARD: &str = "GPU-1";

fn ledger_in(folder: &Path) -> Ledger {
    Ledger::at(&folder.join("entries"), folder)
}

fn enter_on(ledger: &Ledger, limit: u64, is_booked: bool) -> Entry {
    let share = Share { card: CARD.to_owned(), limit_bytes: Some(limit), is_booked };
    let terms = Terms { uuid: 1, limit_bytes: Some(limit), overhead_bytes: 0 };
    ledger.enter(Record::new("job", vec![share]), &[terms]).unwrap()
}

fn admits(entry: &mut Entry, patience: Patience) -> bool {
    entry.try_admit(&[TOTAL], patience).unwrap().is_ok()
}

fn admitted(ledger: &Ledger, limit: u64) -> Option<Entry> {
    let mut entry = enter_on(ledger, limit, true);
    admits(&mut entry, Patience::None).then_some(entry)
}

fn files_in(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect()
}

#[test]
fn a_share_counts_until_its_last_process_is_gone() {
    let folder = tempfile::tempdir().unwrap();
    let ledger = ledger_in(folder.path());
    let entry = admitted(&ledger, 60).unwrap();
    let (first, second) = (Member::join(entry.folder()).unwrap(), Member::join(entry.folder()).unwrap());
    assert_eq!(
        [first.charge(0, 35), second.charge(0, 26), second.charge(0, 25)],
        [Ok(()), Err(Refused), Ok(())]
    );
    assert_eq!(first.charge(0, u64::MAX), Err(Refused));
    second.note_peak(0);
    assert_eq!(ledger.promised_unused_bytes(CARD), 0);

    drop(first);
    assert_eq!(ledger.promised_unused_bytes(CARD), 35);
    assert_eq!(second.charge(0, 35), Ok(()));
    drop(entry);
    assert!(admitted(&ledger, 41).is_none() && admitted(&ledger, 40).is_some());

    drop(second);
    assert!(admitted(&ledger, TOTAL).is_some());
    assert_eq!(files_in(folder.path()), [ledger.folder()]);
    assert!(files_in(ledger.folder()).is_empty());
}

#[test]
fn the_limit_outlives_the_jobs_folder() {
    let folder = tempfile::tempdir().unwrap();
    let ledger = ledger_in(folder.path());
    let mut entry = admitted(&ledger, 60).unwrap();
    let (first, second) = (Member::join(entry.folder()).unwrap(), Member::join(entry.folder()).unwrap());
    first.charge(0, 40).unwrap();
    fs::remove_dir_all(entry.folder()).unwrap();
    entry.heal().unwrap();
    assert_eq!([second.charge(0, 21), second.charge(0, 20)], [Err(Refused), Ok(())]);
    assert!(admitted(&ledger, 41).is_none());
}

#[test]
fn a_card_that_was_not_booked_counts_from_its_first_use() {
    let folder = tempfile::tempdir().unwrap();
    let ledger = ledger_in(folder.path());
    let mut entry = enter_on(&ledger, 60, false);
    assert!(admits(&mut entry, Patience::None) && admitted(&ledger, TOTAL).is_some());
    let member = Member::join(entry.folder()).unwrap();
    member.charge(0, 1).unwrap();
    member.note_peak(0);
    assert!(admitted(&ledger, 41).is_none());
}

#[test]
fn damage_neither_frees_a_share_nor_lasts() {
    let folder = tempfile::tempdir().unwrap();
    let ledger = ledger_in(folder.path());
    let mut entry = admitted(&ledger, 60).unwrap();
    let damages: [fn(&Path); 4] = [
        |path| fs::write(path, b"").unwrap(),
        |path| fs::write(path, b"r{\"command\":\xff").unwrap(),
        |path| File::options().write(true).open(path).unwrap().set_len(1 << 40).unwrap(),
        |path| fs::remove_file(path).unwrap(),
    ];
    for damage in damages {
        for is_copy in [false, true] {
            damage(&if is_copy { entry.folder().join("share") } else { files_in(ledger.folder()).remove(0) });
            assert!(admitted(&ledger, 41).is_none());
            entry.heal().unwrap();
        }
    }
    // As from another container, which sees only the entries.
    let elsewhere = tempfile::tempdir().unwrap();
    fs::remove_dir_all(ledger.folder()).unwrap();
    entry.heal().unwrap();
    assert_eq!(Ledger::at(ledger.folder(), elsewhere.path()).promised_unused_bytes(CARD), 60);
}

#[test]
fn what_lies_among_the_entries_is_passed_over() {
    let folder = tempfile::tempdir().unwrap();
    let ledger = ledger_in(folder.path());
    let entry = admitted(&ledger, 60).unwrap();
    let (real, job_folder) = (files_in(ledger.folder()).remove(0), entry.folder().to_owned());
    let name = |number: u32| ledger.folder().join(format!("memfit-share-{number:016x}-0"));
    let precious = tempfile::tempdir().unwrap();
    fs::write(precious.path().join("kept"), "").unwrap();

    symlink(&real, name(1)).unwrap();
    assert!(Command::new("mkfifo").arg(name(2)).status().unwrap().success());
    fs::create_dir(name(3)).unwrap();
    File::create(name(4)).unwrap().set_len(1 << 40).unwrap();
    fs::copy(&real, name(5)).unwrap();
    let reader = File::open(name(5)).unwrap();
    reader.lock().unwrap();
    let mut link = job_folder.into_os_string().into_string().unwrap();
    link.replace_range(link.len() - 16.., &format!("{:016x}", 5));
    symlink(precious.path(), link).unwrap();

    assert_eq!(ledger.jobs().len(), 1);
    assert!(admitted(&ledger, 40).is_some());
    assert!(!name(4).exists() && !name(5).exists() && precious.path().join("kept").exists());
}

#[test]
fn the_queue_is_in_order_and_a_stopped_job_drops_out_of_it() {
    let folder = tempfile::tempdir().unwrap();
    let ledger = ledger_in(folder.path());
    let _running = admitted(&ledger, 60).unwrap();
    let mut large = enter_on(&ledger, 50, true);
    assert!(!admits(&mut large, Patience::Queue));
    thread::sleep(Duration::from_millis(2));
    let mut small = enter_on(&ledger, 10, true);
    let blocked = small.try_admit(&[TOTAL], Patience::Queue).unwrap().unwrap_err();
    let mut states: Vec<State> = blocked.jobs.iter().map(|job| job.state).collect();
    states.sort_by_key(|&state| state as u8);
    assert_eq!(states, [State::Running, State::Waiting]);

    let long_ago = SystemTime::now() - Duration::from_mins(1);
    File::open(large.folder().join("share")).unwrap().set_modified(long_ago).unwrap();
    assert!(admits(&mut small, Patience::Queue));
}

#[test]
fn racing_claims_never_overbook() {
    let folder = tempfile::tempdir().unwrap();
    let (ledger, booked, admissions) = (ledger_in(folder.path()), AtomicU64::new(0), AtomicU64::new(0));
    let race = |limit: u64| {
        while admissions.load(SeqCst) < 100 {
            if let Some(_entry) = admitted(&ledger, limit) {
                admissions.fetch_add(1, SeqCst);
                let with_own = booked.fetch_add(limit, SeqCst) + limit;
                thread::sleep(Duration::from_millis(1));
                booked.fetch_sub(limit, SeqCst);
                assert!(with_own <= TOTAL);
            }
        }
    };
    thread::scope(|scope| [30, 40, 51, 60, 70, 100].map(|limit| scope.spawn(move || race(limit))).len());
    assert!(ledger.jobs().is_empty());
}

/// The other user's part in the next test: it read-locks every file that it can open, and books a share.
#[test]
#[ignore = "is run by another test"]
#[expect(unsafe_code, clippy::print_stdout)]
fn neighbour() {
    use std::os::fd::IntoRawFd;
    let Some(folder) = env::var_os("NEIGHBOUR_OF") else { return };
    let ledger = ledger_in(Path::new(&folder));
    let folders = files_in(Path::new(&folder));
    for file in folders.iter().flat_map(|folder| files_in(folder)).chain(folders.clone()).flat_map(File::open)
    {
        let lock = libc::flock { l_type: libc::F_RDLCK as i16, l_whence: 0, l_start: 0, l_len: 0, l_pid: 0 };
        let _ = file.try_lock();
        // SAFETY: the call reads one `flock`, which outlives it.
        unsafe { libc::fcntl(file.into_raw_fd(), libc::F_OFD_SETLK, &raw const lock) };
    }
    assert!(admitted(&ledger, 41).is_none());
    let _entry = admitted(&ledger, 30).unwrap();
    println!("\nbooked");
    std::io::stdin().lines().count();
}

#[test]
fn users_count_each_other_and_cannot_hold_each_other_up() {
    const NOBODY: u32 = 65534;
    let folder = tempfile::tempdir_in("/tmp").unwrap();
    let ledger = ledger_in(folder.path());
    let entry = admitted(&ledger, 50).unwrap();
    if entry.folder().metadata().unwrap().uid() != 0 {
        // Only root can start a process as another user.
        return;
    }
    let dying = admitted(&ledger, 10).unwrap();
    for shared in [folder.path(), ledger.folder()] {
        fs::set_permissions(shared, Permissions::from_mode(0o1777)).unwrap();
    }
    let mut neighbour = Command::new("/proc/self/exe");
    neighbour.args(["neighbour", "--ignored", "--nocapture"]).env("NEIGHBOUR_OF", folder.path());
    let mut neighbour = neighbour.uid(NOBODY).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    assert!(BufReader::new(neighbour.stdout.as_mut().unwrap()).lines().any(|line| line.unwrap() == "booked"));

    drop(dying);
    assert_eq!(Member::join(entry.folder()).unwrap().charge(0, 50), Ok(()));
    assert!(admitted(&ledger, 21).is_none() && admitted(&ledger, 20).is_some());
    assert_eq!(ledger.jobs().last().unwrap().user, NOBODY);
    neighbour.kill().and_then(|()| neighbour.wait()).unwrap();
    assert!(admitted(&ledger, 50).is_some());
}
