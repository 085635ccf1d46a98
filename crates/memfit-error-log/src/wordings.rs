//! The wordings of each framework, as they look in squeezed text, and the figures in them.

use crate::figures::{each_after, number, number_after, size, size_after, size_and_rest, size_before};
use crate::{Framework, Memory};

/// The squeezed text on either side of the words that open a message.
#[derive(Clone, Copy)]
pub struct Reading<'a> {
    pub before: &'a str,
    /// Up to the next message.
    pub after: &'a str,
    /// The same, but through any that follow.
    pub onward: &'a str,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// Logged by an allocator that may have tried again and succeeded.
    Warning,
    /// The report of TensorFlow's and JAX's allocator, before the exception.
    Report,
    /// That allocator's `Limit` and `InUse`.
    Statistics,
    /// A CUDA library could not get memory of its own.
    Library,
    /// A compiled program needs more than the device has.
    Program,
    Exception,
}

#[derive(Clone, Debug)]
pub struct Message {
    pub framework: Framework,
    pub memory: Memory,
    pub form: Form,
    pub line: u64,
    pub device: Option<u64>,
    pub requested: Option<u64>,
    pub total: Option<u64>,
    /// The total is the share that the allocator took, and not the card's.
    pub total_is_pool: bool,
    pub free: Option<u64>,
    pub allocated: Option<u64>,
    pub cached: Option<u64>,
    pub limit: Option<u64>,
    /// All that this process holds on the card.
    pub own: Option<u64>,
    /// What each process named by its id holds.
    pub processes: Vec<u64>,
    /// The need of the whole compiled program.
    pub program: Option<u64>,
}

impl Message {
    fn new(framework: Framework, memory: Memory, requested: Option<u64>) -> Self {
        Self {
            framework,
            memory,
            form: Form::Exception,
            line: 0,
            device: None,
            requested,
            total: None,
            total_is_pool: false,
            free: None,
            allocated: None,
            cached: None,
            limit: None,
            own: None,
            processes: Vec::new(),
            program: None,
        }
    }

    fn with_card(self, free: Option<u64>, total: Option<u64>) -> Self {
        Self { total, free, ..self }
    }

    /// Of several messages, the heaviest is the one to explain.
    pub fn weight(&self) -> u8 {
        match (self.form, self.requested.or(self.total)) {
            (Form::Warning, None) => 0,
            (Form::Warning | Form::Statistics, Some(_)) => 2,
            (_, None) => 1,
            _ => 3,
        }
    }
}

type Read = fn(Reading) -> Option<Message>;

pub const WORDINGS: [(&str, Read); 34] = [
    ("outofmemory.triedtoallocate", torch_caching),
    ("outofmemory.allocationwaspreemptivelyrejected", torch_rejected),
    ("wouldexceedallowedmemory", torch_async),
    ("backendoutofmemory", torch_mps),
    ("invalidbuffersize:", |r| Some(Message::new(Framework::PyTorch, Memory::Mps, Some(size(r.after)?)))),
    ("youtriedtoallocate", torch_host),
    ("failedwithoomondevice", torch_warning),
    ("outofmemoryerror:allocationondevice", bare),
    ("cudaoutofmemory", bare),
    ("hipoutofmemory", bare),
    ("xpuoutofmemory", |r| Some(Message { memory: Memory::Xpu, ..bare(r)? })),
    ("erroroutofdevicememory", |r| Some(Message { memory: Memory::Xpu, ..bare(r)? })),
    ("error:outofmemory", |r| {
        ends_with_any(r.before, &["cuda", "hip", "driver", "runtime"]).then(|| bare(r))?
    }),
    ("cudaerror(2)", |r| Some(Message { framework: Framework::Paddle, ..bare(r)? })),
    ("runtimeerror(2):outofmemory", bare),
    ("erroroutofmemory", |r| ends_with_any(r.before, &["cuda", "hip"]).then(|| driver_status(r))?),
    ("[cuda]:outofmemory", bare),
    ("cudafailure2outofmemory", library),
    ("statusallocfailed", library),
    ("allocationfailed", |r| {
        ends_with_any(r.before, &["cudnnstatusinternalerrordevice"]).then(|| library(r))?
    }),
    ("oomwhenallocatingtensor", tensorflow_shape),
    ("ranoutofmemorytryingtoallocate", bfc_report),
    ("totalofinusechunks:", bfc_chunks),
    ("inuse:", bfc_statistics),
    ("failedtoallocate", failed_to_allocate),
    ("outofmemorywhiletryingtoallocate", xla_request),
    ("outofmemoryallocating", xla_host),
    ("attemptingtoallocate", tpu_buffer),
    ("attemptingtoreserve", tpu_buffer),
    ("ranoutofmemoryinmemoryspace", tpu_program),
    ("outofmemoryerroron", paddle),
    ("enforceallocatingavailablefailed,", |_| Some(Message::new(Framework::Paddle, Memory::Gpu, None))),
    ("failtoallocmemoryof", |r| Some(Message::new(Framework::Paddle, Memory::Host, Some(number(r.after)?)))),
    ("couldnotallocatepinnedhostmemory", tensorflow_pinned),
];

/// Adds `next` to `open` if both tell of one failure, as a report, its statistics and the exception do.
pub fn merge(open: &mut Message, next: &Message) -> bool {
    let is_xla = |message: &Message| matches!(message.framework, Framework::TensorFlow | Framework::Jax);
    if !is_xla(open) || !is_xla(next) {
        return false;
    }
    // A report rounds the size that it prints.
    let same_request = match (open.requested, next.requested) {
        (Some(one), Some(other)) => one.abs_diff(other) <= (one / 100).max(256),
        _ => true,
    };
    match (open.form, next.form) {
        (Form::Report | Form::Statistics | Form::Exception, Form::Statistics) => {
            if open.total.is_none() || open.total_is_pool {
                open.total = next.total.or(open.total);
                open.total_is_pool = true;
            }
            open.allocated = next.allocated.or(open.allocated);
            open.free = open.free.or(next.free);
        }
        (Form::Exception, Form::Report) if same_request => {}
        (Form::Statistics, Form::Report) => {
            (open.form, open.requested, open.line) = (Form::Report, next.requested, next.line);
        }
        (Form::Report | Form::Statistics | Form::Exception, Form::Exception) if same_request => {
            // The exception is often printed again as it travels up.
            if open.form != Form::Exception {
                open.framework = next.framework;
            }
            open.form = Form::Exception;
            open.requested = next.requested.or(open.requested);
            open.device = next.device.or(open.device);
            open.program = next.program.or(open.program);
        }
        _ => return false,
    }
    true
}

fn ends_with_any(text: &str, endings: &[&str]) -> bool {
    endings.iter().any(|ending| text.ends_with(ending))
}

fn first(text: &str, length: usize) -> &str {
    &text[..text.len().min(length)]
}

/// For the wordings of XLA, which several frameworks share: the one named last before the message.
fn named_framework(reading: Reading, otherwise: Framework) -> Framework {
    const NAMES: [(&str, Framework); 6] = [
        ("torchxla", Framework::PyTorch),
        ("tensorflow", Framework::TensorFlow),
        ("keras", Framework::TensorFlow),
        ("resourceexhaustederror", Framework::TensorFlow),
        ("jax", Framework::Jax),
        ("xlaruntimeerror", Framework::Jax),
    ];
    let places = NAMES.iter().filter_map(|(name, framework)| Some((reading.before.rfind(name)?, *framework)));
    places.max_by_key(|place| place.0).map_or(otherwise, |place| place.1)
}

fn torch_caching(Reading { before, after, .. }: Reading) -> Option<Message> {
    let memory = match before {
        _ if before.ends_with("xpu") => Memory::Xpu,
        _ if before.ends_with("npu") => Memory::Npu,
        _ => Memory::Gpu,
    };
    // What follows the message may have sizes of its own.
    let ends = ["butunallocated", "intotalbypytorch", "cached)"];
    let after =
        first(after, ends.iter().filter_map(|end| Some(after.find(end)? + end.len())).min().unwrap_or(600));
    let requested = size(after.strip_prefix("morethan").unwrap_or(after));
    let allocated = size_before(after, "alreadyallocated").or_else(|| size_before(after, "isallocatedby"));
    let reserved = size_before(after, "reservedintotal");
    let processes = each_after(after, "process").filter(|text| number(text).is_some());
    let message = Message {
        device: number_after(first(after, 32), "pu"),
        total: size_before(after, "totalcapacity")
            .or_else(|| size_after(after, "totalcapacityof"))
            .or_else(|| size_after(after, "totalcapactyof")),
        free: size_before(after, "isfree").or_else(|| size_before(after, "free")),
        allocated,
        cached: size_before(after, "isreservedby")
            .or_else(|| Some(reserved?.saturating_sub(allocated?)))
            .or_else(|| size_before(after, "cached")),
        limit: size_before(after, "allowed"),
        own: size_after(after, "thisprocesshas"),
        processes: processes.filter_map(|text| size_after(first(text, 32), "has")).collect(),
        ..Message::new(Framework::PyTorch, memory, requested)
    };
    requested.or(message.total).map(|_| message)
}

fn torch_rejected(Reading { after, .. }: Reading) -> Option<Message> {
    let figure = |words| size_after(after, words);
    Some(Message {
        allocated: figure("allocated"),
        total: figure("devicetotal").or_else(|| figure("totalmemory")),
        limit: figure("limit(").or_else(|| figure("limit")).or_else(|| figure("allowed")).or(Some(0)),
        ..Message::new(Framework::PyTorch, Memory::Gpu, Some(figure("requestedsize")?))
    })
}

fn torch_async(Reading { before, after, .. }: Reading) -> Option<Message> {
    after.contains("outofmemory").then(|| Message {
        device: each_after(before, "ondevice").last().and_then(number),
        allocated: size_after(after, "currentlyallocated"),
        total: size_after(after, "devicelimit"),
        free: size_after(after, "tocuda)"),
        limit: size_after(after, "memoryfraction)"),
        ..Message::new(Framework::PyTorch, Memory::Gpu, size_after(after, "requested"))
    })
}

fn torch_mps(Reading { before, after, .. }: Reading) -> Option<Message> {
    let (allocated, total) = (size_after(after, "mpsallocated"), size_after(after, "maxallowed"));
    let free =
        || Some(total?.saturating_sub(allocated?).saturating_sub(size_after(after, "otherallocations")?));
    before.ends_with("mps").then(|| Message {
        allocated,
        total,
        free: free(),
        ..Message::new(Framework::PyTorch, Memory::Mps, size_after(after, "triedtoallocate"))
    })
}

fn torch_host(Reading { before, after, .. }: Reading) -> Option<Message> {
    // The oldest wording rounds down to whole GB, often to 0.
    let requested = size(after).filter(|&bytes| bytes > 0);
    before.ends_with("memory:").then(|| Message::new(Framework::PyTorch, Memory::Host, requested))
}

fn torch_warning(Reading { after, .. }: Reading) -> Option<Message> {
    let requested = size_after(after, "tryingtoallocate").or_else(|| size_after(after, "tryingtomap"))?;
    Some(Message {
        form: Form::Warning,
        device: number(after),
        free: number_after(after, "(free"),
        total: number_after(after, ",total"),
        ..Message::new(Framework::PyTorch, Memory::Gpu, Some(requested))
    })
}

/// A message with no figures.
fn bare(reading: Reading) -> Option<Message> {
    // A traceback may quote the code that looks for the message.
    let is_code = ["instr(", "notin", "inrepr(", "ine.", "inerr", "inexc", "inmsg", "inmessage"];
    let is_code = is_code.iter().any(|code| reading.after.starts_with(code));
    (!is_code).then(|| Message::new(Framework::PyTorch, Memory::Gpu, None))
}

fn library(reading: Reading) -> Option<Message> {
    let is_tensorflow = ["handle:cublas", "handle:cudnn"].iter().any(|words| reading.before.ends_with(words));
    let framework =
        if is_tensorflow { named_framework(reading, Framework::TensorFlow) } else { Framework::PyTorch };
    Some(Message { form: Form::Library, framework, ..bare(reading)? })
}

/// The driver's own status code, which TensorFlow logs and may outlive.
fn driver_status(reading: Reading) -> Option<Message> {
    let otherwise = if reading.before.ends_with("hip") { Framework::PyTorch } else { Framework::TensorFlow };
    let follows_request = reading.before.contains("failedtoallocate");
    (!follows_request).then(|| Message {
        form: Form::Warning,
        ..Message::new(named_framework(reading, otherwise), Memory::Gpu, None)
    })
}

/// From an allocator's name, such as `GPU_0_bfc`, `gpu_host_bfc` or `cpu`.
fn allocator_memory(name: &str) -> (Memory, Option<u64>) {
    let name = first(name, 12);
    if ["cpu", "mklcpu", "gpuhost", "cudahost"].iter().any(|host| name.starts_with(host)) {
        (Memory::Host, None)
    } else {
        (Memory::Gpu, number_after(name, "gpu"))
    }
}

fn tensorflow_shape(Reading { after, .. }: Reading) -> Option<Message> {
    const TYPES: [(&str, u64); 15] = [
        ("float8", 1),
        ("float16", 2),
        ("float64", 8),
        ("float", 4),
        ("double", 8),
        ("half", 2),
        ("bfloat16", 2),
        ("bool", 1),
        ("int8", 1),
        ("int16", 2),
        ("int32", 4),
        ("int64", 8),
        ("complex64", 8),
        ("complex128", 16),
        ("string", 24),
    ];
    let (shape, rest) = each_after(first(after, 400), "shape[").next()?.split_once(']')?;
    let mut sides = shape.split(',').filter(|side| !side.is_empty());
    let elements = sides.try_fold(1u64, |product, side| Some(product.saturating_mul(side.parse().ok()?)));
    let element_bytes = rest.strip_prefix("andtype").and_then(|name| {
        let name = name.trim_start_matches(['q', 'u']);
        TYPES.iter().find(|(known, _)| name.starts_with(known)).map(|(_, bytes)| *bytes)
    });
    let requested = elements.zip(element_bytes).map(|(elements, bytes)| elements.saturating_mul(bytes));
    let (memory, device) = allocator_memory(each_after(first(rest, 120), "byallocator").next().unwrap_or(""));
    Some(Message { device, ..Message::new(Framework::TensorFlow, memory, requested) })
}

fn bfc_report(reading: Reading) -> Option<Message> {
    let (printed, rest) = size_and_rest(reading.after)?;
    let requested = rest.strip_prefix("(roundedto").and_then(number).unwrap_or(printed);
    let (memory, device) = allocator_memory(each_after(reading.before, "allocator(").last().unwrap_or(""));
    let is_harmless = first(rest, 120).contains("thisisnotafailure");
    Some(Message {
        form: if is_harmless { Form::Warning } else { Form::Report },
        device,
        ..Message::new(named_framework(reading, Framework::TensorFlow), memory, Some(requested))
    })
}

fn statistics(total: Option<u64>, allocated: u64) -> Message {
    Message {
        form: Form::Statistics,
        total: total.filter(|&total| total > 0),
        total_is_pool: true,
        allocated: Some(allocated),
        ..Message::new(Framework::TensorFlow, Memory::Gpu, None)
    }
}

fn bfc_chunks(Reading { after, .. }: Reading) -> Option<Message> {
    Some(statistics(None, size(after)?))
}

fn bfc_statistics(Reading { before, after, .. }: Reading) -> Option<Message> {
    let (_, limit) = before.rsplit_once("limit:").filter(|(_, limit)| !limit.contains("inuse"))?;
    // What the pool has yet to take from the card.
    let free = each_after(before, "availablebytes").last().and_then(number);
    Some(Message { free, ..statistics(Some(number(limit)?), number(after)?) })
}

fn failed_to_allocate(reading: Reading) -> Option<Message> {
    let after = reading.after;
    if after.starts_with("memory") && reading.before.contains("resourceexhausted") {
        return Some(Message::new(Framework::TensorFlow, Memory::Gpu, None));
    }
    let request = after.strip_prefix("requestfor");
    let (printed, rest) = size_and_rest(request.unwrap_or(after))?;
    let requested = rest.strip_prefix('(').and_then(number).unwrap_or(printed);
    let message = |otherwise| Message::new(named_framework(reading, otherwise), Memory::Gpu, Some(requested));
    if request.is_some() {
        Some(Message { device: number_after(rest, "deviceordinal"), ..message(Framework::Jax) })
    } else if reading.before.ends_with("allocasync") {
        let figures = each_after(first(reading.onward, 300), "totalmemory").next();
        let total = figures.and_then(|figures| number_after(first(figures, 40), "/"));
        Some(
            Message { form: Form::Report, ..message(Framework::TensorFlow) }
                .with_card(figures.and_then(number), total),
        )
    } else if first(rest, 40).contains("fromdevice") {
        Some(Message { form: Form::Warning, ..message(Framework::TensorFlow) })
    } else {
        (first(rest, 40).contains("fornew") || reading.before.ends_with("resourceexhausted:"))
            .then(|| message(Framework::Jax))
    }
}

fn tensorflow_pinned(Reading { after, .. }: Reading) -> Option<Message> {
    let requested = number_after(first(after, 32), "ofsize")?;
    Some(Message {
        form: Form::Warning,
        ..Message::new(Framework::TensorFlow, Memory::Host, Some(requested))
    })
}

fn xla_request(reading: Reading) -> Option<Message> {
    let in_graph = first(reading.after, 40).contains("[[node");
    let framework = if in_graph { Framework::TensorFlow } else { named_framework(reading, Framework::Jax) };
    Some(Message {
        program: size_after(reading.after, "totalallocation"),
        ..Message::new(framework, Memory::Gpu, Some(size(reading.after)?))
    })
}

fn xla_host(reading: Reading) -> Option<Message> {
    // CuPy opens its message with the same words, and then groups digits with commas.
    let is_xla = reading.before.contains("resourceexhausted") || reading.before.contains("xla");
    Some(Message { memory: Memory::Host, ..xla_request(reading).filter(|_| is_xla)? })
}

fn tpu_buffer(reading: Reading) -> Option<Message> {
    let free = size_after(first(reading.after, 120), "possible.thereare")?;
    let framework = named_framework(reading, Framework::Jax);
    Some(Message::new(framework, Memory::Tpu, Some(size(reading.after)?)).with_card(Some(free), None))
}

fn tpu_program(reading: Reading) -> Option<Message> {
    let (program, rest) = each_after(first(reading.after, 48), "used").find_map(size_and_rest)?;
    Some(Message {
        form: Form::Program,
        total: size(rest.strip_prefix("of")?),
        program: Some(program),
        ..Message::new(named_framework(reading, Framework::Jax), Memory::Tpu, Some(program))
    })
}

fn paddle(Reading { after, .. }: Reading) -> Option<Message> {
    let requested = size_after(first(after, 64), "cannotallocate")?;
    let free = size_after(after, "availablememoryisonly").or_else(|| size_after(after, "availablememoryis"));
    // What Paddle calls allocated is all that is in use on the card, by anyone.
    let total =
        size_before(after, "memoryhasbeenallocated").zip(free).map(|(used, free)| used.saturating_add(free));
    let message = Message::new(Framework::Paddle, Memory::Gpu, Some(requested)).with_card(free, total);
    Some(Message { device: number_after(first(after, 8), "pu"), ..message })
}
