//! This process's state, made on first use and abandoned at `fork`.

use std::path::Path;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicPtr};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::{env, ptr};

use memfit_null_card::NullCard;
use memfit_protocol::Caveat;
use memfit_protocol::variable::NULL_CARD;

use crate::driver::{callbacks::Callbacks, context::Contexts, memory::Memory, streams::Streams};
use crate::libraries::{Objects, cudnn_plans::Offers, nccl_buffers::Buffers};
use crate::status::{NOT_INITIALIZED, Result, stop};
use crate::xla::Regions;

pub struct Process {
    pub card: NullCard,
    /// The card's device for each CUDA ordinal, from `cuInit` on.
    pub visible: OnceLock<Vec<usize>>,
    pub contexts: Guarded<Contexts>,
    pub memory: Guarded<Memory>,
    pub streams: Guarded<Streams>,
    pub callbacks: Callbacks,
    pub objects: Guarded<Objects>,
    pub offers: Guarded<Offers>,
    pub nccl: Guarded<Buffers>,
    pub guessed: Guarded<Vec<String>>,
    pub regions: Guarded<Regions>,
}

static PROCESS: AtomicPtr<Process> = AtomicPtr::new(ptr::null_mut());
static MADE_CONTEXT: AtomicBool = AtomicBool::new(false);
static FORKED_FROM_CONTEXT: AtomicBool = AtomicBool::new(false);

pub fn process() -> &'static Process {
    if PROCESS.load(SeqCst).is_null() {
        // A thread that loses the race leaks its copy: closing the card would drop the winner's locks.
        let _ = PROCESS.compare_exchange(ptr::null_mut(), Box::into_raw(Box::new(start())), SeqCst, SeqCst);
    }
    // SAFETY: the pointer comes from a box that is never freed, and only a new child sets it back to null.
    unsafe { &*PROCESS.load(SeqCst) }
}

/// The process, unless it is a fork of one with a context. As on a real driver, those cannot use CUDA.
pub fn unforked() -> Result<&'static Process> {
    if FORKED_FROM_CONTEXT.load(SeqCst) { Err(NOT_INITIALIZED) } else { Ok(process()) }
}

pub fn note_context() {
    MADE_CONTEXT.store(true, SeqCst);
    process().card.note_use();
}

/// Tells the user of something that the job depends on and the null GPU has to assume.
pub fn guess(caveat: Caveat) {
    let mut guessed = process().guessed.lock();
    if !guessed.contains(&caveat.code) {
        let _ = process().card.note_guess(&caveat);
        guessed.push(caveat.code);
    }
}

fn start() -> Process {
    extern "C" fn in_child() {
        FORKED_FROM_CONTEXT.store(MADE_CONTEXT.load(SeqCst), SeqCst);
        PROCESS.store(ptr::null_mut(), SeqCst);
    }
    let Some(folder) = env::var_os(NULL_CARD) else {
        stop(&format!("the null GPU is loaded, but {NULL_CARD} is not set; pass it on to subprocesses"));
    };
    let folder = Path::new(&folder);
    let card = NullCard::open(folder)
        .unwrap_or_else(|error| stop(&format!("cannot open the null card in {}: {error}", folder.display())));
    // SAFETY: the handler only touches atomics, and may be registered more than once.
    unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
    Process {
        card,
        visible: OnceLock::new(),
        contexts: Guarded::default(),
        memory: Guarded::default(),
        streams: Guarded::default(),
        callbacks: Callbacks::default(),
        objects: Guarded::default(),
        offers: Guarded::default(),
        nccl: Guarded::default(),
        guessed: Guarded::default(),
        regions: Guarded::default(),
    }
}

pub fn missing(function: &str) -> ! {
    let _ = process().card.note_missing_function(function);
    stop(&format!("the job called {function}, which the null GPU does not implement"))
}

/// A mutex without poisoning: a panic in an export aborts the process anyway.
#[derive(Default)]
pub struct Guarded<T>(Mutex<T>);

impl<T> Guarded<T> {
    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
