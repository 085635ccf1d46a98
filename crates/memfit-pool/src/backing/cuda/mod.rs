//! Device memory, through the driver's virtual-memory calls. Each page is an allocation of its own,
//! since the driver cannot split one, and any page may have to move.

#![allow(unsafe_code)]

pub mod driver;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering};

use driver::{Access, Driver, Handle, NOT_READY, OUT_OF_MEMORY, Properties, access_for, device_memory};

use super::{Backing, DEVICE_ALIGNMENT, Event, Failure, Layout, PAGE_BYTES, card_page_bytes, reserve_amply};
use crate::{Error, Stream};

const SUPPORTS_VIRTUAL_MEMORY: i32 = 102;
const MINIMUM_GRANULARITY: i32 = 0;
const EVENT_WITHOUT_TIMING: u32 = 2;

static IS_EXITING: AtomicBool = AtomicBool::new(false);

/// Calls a driver function, and names it in any failure.
macro_rules! call {
    ($driver:expr, $name:ident($($argument:expr),*)) => {{
        // SAFETY: pointers are to live values of the declared types, and handles came from the driver.
        let status = unsafe { ($driver.$name)($($argument),*) };
        $driver.check(stringify!($name), status)
    }};
}

pub struct Cuda {
    driver: Driver,
    device: i32,
    context: Handle,
    process: u32,
    properties: Properties,
    /// For the device and each of its peers: enabling peer access does not cover mapped memory.
    access: Vec<Access>,
    layout: Layout,
    /// The allocation behind each page.
    mapped: BTreeMap<usize, Handle>,
    spare_events: Vec<Event>,
    /// What the driver would not take back at the time: mapped addresses, and allocations. Tried again later.
    stray_mappings: Vec<usize>,
    stray_allocations: Vec<Handle>,
}

impl Cuda {
    pub fn new(driver: Driver, ordinal: u32) -> Result<(Self, Layout), Error> {
        let (mut device, mut is_supported, mut capacity, mut context) = (0, 0, 0, 0);
        if IS_EXITING.load(Ordering::Relaxed) {
            return Err(out_of_reach());
        }
        call!(driver, cuInit(0))?;
        watch_for_exit();
        call!(driver, cuDeviceGet(&raw mut device, ordinal.try_into().unwrap_or(-1)))?;
        call!(driver, cuDeviceGetAttribute(&raw mut is_supported, SUPPORTS_VIRTUAL_MEMORY, device))?;
        if is_supported == 0 {
            let reason =
                format!("CUDA device {ordinal} lacks virtual memory management, which the pool needs");
            return Err(Error::Unavailable { reason });
        }
        call!(driver, cuDeviceTotalMem_v2(&raw mut capacity, device))?;
        let (properties, access) = (device_memory(device), users(&driver, device)?);
        call!(driver, cuDevicePrimaryCtxRetain(&raw mut context, device))?;
        let mut cuda = Self {
            driver,
            device,
            context,
            process: std::process::id(),
            properties,
            access,
            layout: Layout {
                base: 0,
                range_bytes: 0,
                page_bytes: PAGE_BYTES,
                alignment: DEVICE_ALIGNMENT,
                capacity_bytes: Some(capacity),
            },
            mapped: BTreeMap::new(),
            spare_events: Vec::new(),
            stray_mappings: Vec::new(),
            stray_allocations: Vec::new(),
        };
        cuda.in_context(|cuda| cuda.reserve(capacity))?;
        let layout = cuda.layout;
        Ok((cuda, layout))
    }

    fn reserve(&mut self, capacity: usize) -> Result<(), Failure> {
        let (mut granule, properties) = (0, &raw const self.properties);
        call!(self.driver, cuMemGetAllocationGranularity(&raw mut granule, properties, MINIMUM_GRANULARITY))?;
        let page_bytes = granule.max(card_page_bytes(capacity)).next_power_of_two();
        let (base, range_bytes) = reserve_amply(capacity, page_bytes, |bytes| {
            let mut base = 0;
            call!(self.driver, cuMemAddressReserve(&raw mut base, bytes, page_bytes, 0, 0)).map(|()| base)
        })?;
        self.layout = Layout { base, range_bytes, page_bytes, ..self.layout };
        Ok(())
    }

    /// The driver may be gone during exit, and belongs to the parent after a fork.
    fn can_call_driver(&self) -> bool {
        !IS_EXITING.load(Ordering::Relaxed) && std::process::id() == self.process
    }

    /// Runs `work` with the primary context current, and leaves the thread's own context as it was.
    fn in_context<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T, Failure>) -> Result<T, Failure> {
        if !self.can_call_driver() {
            return Err(Failure::Other(out_of_reach()));
        }
        call!(self.driver, cuCtxPushCurrent_v2(self.context))?;
        let result = work(self);
        let mut popped = 0;
        // The work is done, whatever this says.
        let _ = call!(self.driver, cuCtxPopCurrent_v2(&raw mut popped));
        result
    }

    fn address(&self, page: usize) -> usize {
        self.layout.base + page * self.layout.page_bytes
    }

    fn attach(&mut self, page: usize, allocation: Handle) -> Result<(), Failure> {
        self.clear_strays();
        call!(self.driver, cuMemMap(self.address(page), self.layout.page_bytes, 0, allocation, 0))
    }

    fn detach(&self, first: usize, pages: usize) -> Result<(), Failure> {
        call!(self.driver, cuMemUnmap(self.address(first), pages * self.layout.page_bytes))
    }

    fn open(&self, pages: &Range<usize>) -> Result<(), Failure> {
        let bytes = pages.len() * self.layout.page_bytes;
        let (access, count) = (self.access.as_ptr(), self.access.len());
        call!(self.driver, cuMemSetAccess(self.address(pages.start), bytes, access, count))
    }

    fn create(&mut self, page: usize) -> Result<(), Failure> {
        let (mut allocation, bytes) = (0, self.layout.page_bytes);
        call!(self.driver, cuMemCreate(&raw mut allocation, bytes, &raw const self.properties, 0))?;
        self.attach(page, allocation).inspect_err(|_| self.stray_allocations.push(allocation))?;
        self.mapped.insert(page, allocation);
        Ok(())
    }

    /// Gives back whatever is mapped among `pages`, now if the driver allows.
    fn abandon(&mut self, pages: Range<usize>) {
        for (page, allocation) in self.mapped.extract_if(pages, |_, _| true) {
            self.stray_mappings.push(page);
            self.stray_allocations.push(allocation);
        }
        self.clear_strays();
    }

    fn clear_strays(&mut self) {
        let mut pages = std::mem::take(&mut self.stray_mappings);
        pages.retain(|page| self.detach(*page, 1).is_err());
        self.stray_mappings = pages;
        self.stray_allocations.retain(|allocation| call!(self.driver, cuMemRelease(*allocation)).is_err());
    }
}

impl Backing for Cuda {
    fn map(&mut self, pages: Range<usize>) -> Result<(), Failure> {
        self.in_context(|cuda| {
            // A hopeless request must not fill the card on its way to failing.
            if Some((cuda.mapped.len() + pages.len()) * cuda.layout.page_bytes) > cuda.layout.capacity_bytes {
                return cuda.driver.check("cuMemCreate", OUT_OF_MEMORY);
            }
            let created = pages.clone().try_for_each(|page| cuda.create(page));
            created.and_then(|()| cuda.open(&pages)).inspect_err(|_| cuda.abandon(pages))
        })
    }

    fn unmap(&mut self, page: usize) -> Result<(), Failure> {
        self.in_context(|cuda| {
            cuda.detach(page, 1)?;
            cuda.stray_allocations.extend(cuda.mapped.remove(&page));
            cuda.clear_strays();
            Ok(())
        })
    }

    /// The new addresses are made ready before the old ones go, so that a failure loses nothing.
    fn relocate(&mut self, from: usize, to: Range<usize>) -> Result<(), Failure> {
        self.in_context(|cuda| {
            let mut attached = 0;
            let moves = (from..).zip(to.clone());
            let ready = moves
                .clone()
                .try_for_each(|(old, new)| cuda.attach(new, cuda.mapped[&old]).map(|()| attached += 1));
            ready.and_then(|()| cuda.open(&to)).and_then(|()| cuda.detach(from, to.len())).inspect_err(
                |_| {
                    cuda.stray_mappings.extend(to.take(attached));
                    cuda.clear_strays();
                },
            )?;
            for (old, new) in moves {
                let allocation = cuda.mapped.remove(&old);
                cuda.mapped.extend(allocation.map(|allocation| (new, allocation)));
            }
            Ok(())
        })
    }

    fn longest_move(&self) -> usize {
        usize::MAX
    }

    fn synchronize(&mut self) -> Result<(), Failure> {
        self.in_context(|cuda| call!(cuda.driver, cuCtxSynchronize()))
    }

    fn record(&mut self, stream: Stream) -> Result<Event, Failure> {
        self.in_context(|cuda| {
            let mut event = cuda.spare_events.pop().unwrap_or(0);
            if event == 0 {
                call!(cuda.driver, cuEventCreate(&raw mut event, EVENT_WITHOUT_TIMING))?;
            }
            call!(cuda.driver, cuEventRecord(event, stream.0)).inspect_err(|_| cuda.discard(event))?;
            Ok(event)
        })
    }

    fn has_happened(&mut self, event: Event) -> Result<bool, Failure> {
        self.in_context(|cuda| {
            // SAFETY: the event came from `record`.
            match unsafe { (cuda.driver.cuEventQuery)(event) } {
                NOT_READY => Ok(false),
                status => cuda.driver.check("cuEventQuery", status).map(|()| true),
            }
        })
    }

    fn discard(&mut self, event: Event) {
        self.spare_events.push(event);
    }
}

impl Drop for Cuda {
    /// Failures have nobody to go to. What the driver keeps, it takes back when the process ends.
    fn drop(&mut self) {
        if !self.can_call_driver() {
            return;
        }
        let _ = self.in_context(|cuda| {
            let _ = call!(cuda.driver, cuCtxSynchronize());
            cuda.abandon(0..usize::MAX);
            cuda.clear_strays();
            for event in &cuda.spare_events {
                let _ = call!(cuda.driver, cuEventDestroy_v2(*event));
            }
            match cuda.layout.range_bytes {
                0 => Ok(()),
                bytes => call!(cuda.driver, cuMemAddressFree(cuda.layout.base, bytes)),
            }
        });
        let _ = call!(self.driver, cuDevicePrimaryCtxRelease_v2(self.device));
    }
}

/// The device, and those that can reach its memory.
fn users(driver: &Driver, device: i32) -> Result<Vec<Access>, Failure> {
    let (mut count, mut access) = (0, vec![access_for(device)]);
    call!(driver, cuDeviceGetCount(&raw mut count))?;
    for ordinal in 0..count {
        let (mut peer, mut can_reach) = (0, 0);
        call!(driver, cuDeviceGet(&raw mut peer, ordinal))?;
        if peer != device {
            call!(driver, cuDeviceCanAccessPeer(&raw mut can_reach, peer, device))?;
        }
        access.extend((can_reach != 0).then(|| access_for(peer)));
    }
    Ok(access)
}

fn out_of_reach() -> Error {
    Error::Unavailable {
        reason: "CUDA cannot be used in a forked child, or while the process is exiting".into(),
    }
}

/// Exit handlers run last in, first out. Registered after `cuInit`, this one runs before the driver's.
fn watch_for_exit() {
    static WATCHING: Once = Once::new();
    extern "C" fn note_exit() {
        IS_EXITING.store(true, Ordering::Relaxed);
    }
    // SAFETY: the handler only sets a flag.
    WATCHING.call_once(|| _ = unsafe { libc::atexit(note_exit) });
}
