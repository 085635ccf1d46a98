//! A job's own files: making them, keeping them whole, and removing them.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io;
use std::os::fd::{OwnedFd, RawFd};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use crate::accounts::{self, Terms, Usage};
use crate::holder::{self, Holder};
use crate::record::{COMMAND_FILE, COPY_FILE};
use crate::{Ledger, Record, State, files};

/// Above the descriptors that shell scripts name, and below the usual limit.
const FIRST_INHERITED: RawFd = 700;

struct Sheet {
    path: PathBuf,
    file: File,
}

impl Sheet {
    fn create(path: PathBuf, contents: &[u8]) -> io::Result<Self> {
        let file = files::create_locked(&path)?;
        file.write_all_at(contents, 0).inspect_err(|_| drop(fs::remove_file(&path)))?;
        Ok(Self { path, file })
    }

    /// Whether the path still leads to this file, with these contents, for all to read.
    fn is_whole(&self, contents: &[u8]) -> bool {
        let found = files::read_owned(&self.path, files::own_user(), contents.len() + 1);
        found.zip(self.file.metadata().ok()).is_some_and(|((bytes, found), own)| {
            bytes == contents && found.ino() == own.ino() && found.mode() & libc::S_IROTH != 0
        })
    }
}

/// Dropping it leaves the ledger, unless other processes of the job live on.
pub struct Entry {
    pub(crate) ledger: Ledger,
    pub(crate) id: u64,
    pub(crate) record: Record,
    state: State,
    folder: PathBuf,
    public: Sheet,
    copy: Sheet,
    holder: Holder,
    /// Its lock keeps `systemd-tmpfiles` from ageing the folder out.
    _folder_lock: File,
    /// After the files above, so that they are closed when it looks for survivors.
    _tidy: Tidy,
}

struct Tidy {
    ledger: Ledger,
    id: u64,
}

impl Drop for Tidy {
    fn drop(&mut self) {
        self.ledger.remove_if_dead(self.id);
    }
}

impl Ledger {
    /// Enters a job that asks for nothing yet. `terms` go with the record's shares.
    pub fn enter(&self, record: Record, terms: &[Terms]) -> io::Result<Entry> {
        fs::create_dir_all(self.folder())?;
        let id = files::random_id()?;
        let tidy = Tidy { ledger: self.clone(), id };
        let folder = self.job_folder(id);
        DirBuilder::new().mode(0o700).create(&folder)?;
        let holder = Holder::create(&folder)?;
        let folder_lock = File::open(&folder)?;
        let _ = folder_lock.try_lock();
        folder_lock.set_permissions(Permissions::from_mode(0o755))?;
        accounts::create(&folder, terms)?;
        let contents = record.to_bytes(State::Idle);
        Ok(Entry {
            copy: Sheet::create(folder.join(COPY_FILE), &contents)?,
            public: Sheet::create(self.entry_path(id, files::random_id()?), &contents)?,
            ledger: self.clone(),
            id,
            record,
            state: State::Idle,
            folder,
            holder,
            _folder_lock: folder_lock,
            _tidy: tidy,
        })
    }
}

impl Entry {
    /// The job's own folder, which lasts as long as the job.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The job's own user then sees this in place of the record's command.
    pub fn keep_command(&self, command: &str) -> io::Result<()> {
        let file =
            File::options().write(true).create_new(true).mode(0o600).open(self.folder.join(COMMAND_FILE))?;
        file.write_all_at(command.as_bytes(), 0)
    }

    pub(crate) fn set_state(&mut self, state: State) -> io::Result<()> {
        self.state = state;
        [&self.copy, &self.public].iter().try_for_each(|sheet| sheet.file.write_all_at(&[state as u8], 0))
    }

    /// Descriptors for the job to inherit, which keep it in the ledger if this process is killed.
    /// The first is the one for [`crate::keep_job_alive`].
    pub fn inheritance(&self) -> io::Result<[OwnedFd; 2]> {
        let inheritable = |file| files::inheritable(file, FIRST_INHERITED);
        Ok([inheritable(&self.holder.file)?, inheritable(&self.public.file)?])
    }

    /// Writes anew whatever has been damaged or removed. Call it now and then.
    pub fn heal(&mut self) -> io::Result<()> {
        let contents = self.record.to_bytes(self.state);
        if !self.public.is_whole(&contents) {
            fs::create_dir_all(self.ledger.folder())?;
            let fresh = Sheet::create(self.ledger.entry_path(self.id, files::random_id()?), &contents)?;
            let _ = fs::remove_file(std::mem::replace(&mut self.public, fresh).path);
        }
        // Once the folder is gone its name is anybody's.
        if self.holder.file.metadata()?.nlink() > 0 {
            if !self.copy.is_whole(&contents) {
                let _ = fs::remove_file(&self.copy.path);
                self.copy = Sheet::create(self.copy.path.clone(), &contents)?;
            }
            holder::remove_dead(&self.folder);
        }
        Ok(())
    }

    /// For each share. `None` if the accounts were removed or damaged.
    pub fn usage(&self) -> Option<Vec<Usage>> {
        accounts::read(&self.folder, files::own_user())
    }

    /// Leaves the ledger, and says whether other processes of the job keep its share.
    pub fn leave(self) -> bool {
        let folder = self.folder.clone();
        drop(self);
        holder::any_alive(&folder)
    }
}
