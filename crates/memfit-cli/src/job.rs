//! The flags of every command that runs a job on the null GPU.

use std::ffi::OsString;
use std::time::Duration;

use memfit_device::parse_size;
use memfit_engine::{CardChoice, Job};
use memfit_launch::{Edit, Extent, MAX_DEVICES, Policy, Steps};
use memfit_protocol::{Elsewhere, Package, variable};

/// By default. Each has a copy of the job's libraries in RAM.
const MOST_JOBS: usize = 8;
/// A sampler shuffles a list of them all, which takes 4 GB of RAM at this size.
const MOST_SAMPLES: u64 = 100_000_000;

#[derive(clap::Args)]
#[command(next_help_heading = "Card")]
pub struct CardArguments {
    /// A card or instance from `memfit gpus`, or a file from `memfit calibrate`; for fit also a list, or `all` [default: the local card and its free memory]
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    gpu: Vec<String>,
    /// How many such cards the job sees [default: 1, the instance's, or one for each rank that its launcher starts]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=MAX_DEVICES as i64))]
    gpu_count: Option<u32>,
    /// The card's size, or with --device cpu the RAM, such as 8GiB
    #[arg(long, value_name = "SIZE", value_parser = parse_size, allow_hyphen_values = true)]
    memory: Option<u64>,
    /// The RAM of the machine that will run the job [default: the instance's, or this machine's for its own card]
    #[arg(long, value_name = "SIZE", value_parser = parse_size, allow_hyphen_values = true)]
    host_memory: Option<u64>,
    /// The allowance for the CUDA context and libraries [default: the card's estimate]
    #[arg(long, value_name = "SIZE", value_parser = parse_size, allow_hyphen_values = true)]
    overhead: Option<u64>,
    /// What cuDNN asks for in each convolution [default: what the job's own cuDNN answers]
    #[arg(long, value_name = "SIZE", value_parser = parse_size, allow_hyphen_values = true)]
    workspace: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
enum Allocator {
    Pytorch,
    Memfit,
}

#[derive(Clone, Copy, clap::Args)]
pub struct AllocatorArgument {
    /// PyTorch's CUDA allocator: its own, or memfit's pool, which is untested on a real card
    #[arg(long, value_enum, default_value = "pytorch", value_name = "NAME")]
    allocator: Allocator,
}

impl AllocatorArgument {
    pub fn is_memfit(self) -> bool {
        self.allocator == Allocator::Memfit
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
enum Device {
    Cuda,
    Cpu,
}

#[derive(Clone, Copy, clap::Args)]
#[command(next_help_heading = "Device")]
pub struct DeviceArguments {
    /// With cpu, the job runs for real on memfit's pool, with your files protected
    #[arg(long, value_enum, default_value = "cuda", value_name = "NAME")]
    device: Device,
    #[command(flatten)]
    allocator: AllocatorArgument,
}

impl DeviceArguments {
    pub fn is_cpu(self) -> bool {
        self.device == Device::Cpu
    }
}

/// For a command that has no `--device`.
impl From<AllocatorArgument> for DeviceArguments {
    fn from(allocator: AllocatorArgument) -> Self {
        Self { device: Device::Cuda, allocator }
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Job")]
pub struct JobArguments {
    /// Give up after this long in all, such as 90, 90s, 10m or 1h
    #[arg(long, value_name = "SECONDS", value_parser = parse_duration)]
    timeout: Option<Duration>,
    /// Change a value of a YAML, JSON, TOML, Python or notebook file, for the job alone. VALUE may be {batch}
    #[arg(long, value_name = "FILE:KEY=VALUE", value_parser = Edit::parse)]
    pub set: Vec<Edit>,
    /// Load models from the Hub, torchvision and torch.hub without downloading their weights
    #[arg(long)]
    no_weights: bool,
    /// The training set counts as N samples. Those that are here are repeated, and missing pictures are made up
    #[arg(long, value_name = "N", value_parser = parse_samples, allow_hyphen_values = true)]
    samples: Option<u64>,
    /// The real machine has these packages, so memfit stands in for them: flash-attn, xformers, apex, or none
    #[arg(long, value_name = "PACKAGES", value_delimiter = ',', value_parser = parse_package)]
    with: Vec<With>,
    /// Let the job use the network, and keep the models that it downloads
    #[arg(long)]
    allow_network: bool,
    /// Run even where the kernel cannot protect your files from the job's junk results
    #[arg(long)]
    unprotected: bool,
    /// The rank of a distributed job to run [default: the first, and for fit the last too]
    #[arg(long, value_name = "N")]
    rank: Option<u32>,
    /// The job, as you would start it, or a notebook
    #[arg(value_name = "COMMAND", trailing_var_arg = true)]
    pub command: Vec<OsString>,
}

impl CardArguments {
    /// With no command, and the defaults of all else.
    pub fn job(&self) -> Job {
        let &Self { ref gpu, gpu_count, memory, host_memory, overhead, workspace } = self;
        // A file's name may have a comma.
        let whole = gpu.join(",");
        let gpu = if std::path::Path::new(&whole).is_file() { vec![whole] } else { gpu.clone() };
        Job {
            jobs: 1,
            card: CardChoice { gpu, gpu_count, memory, overhead, workspace, host_memory },
            ..Job::default()
        }
    }
}

impl JobArguments {
    pub fn job(&self, card: &CardArguments, device: DeviceArguments) -> Job {
        Job {
            command: self.command.clone(),
            edits: self.set.clone(),
            on_cpu: device.is_cpu(),
            on_cuda_pool: device.allocator.is_memfit(),
            policy: Policy {
                allow_network: self.allow_network,
                no_weights: self.no_weights,
                unprotected: self.unprotected,
            },
            elsewhere: Elsewhere {
                host_memory_bytes: None,
                samples: self.samples,
                packages: self.with.iter().filter_map(|with| with.0).collect(),
                has_no_others: self.with.iter().any(|with| with.0.is_none()),
            },
            timeout: self.timeout,
            rank: self.rank,
            ..card.job()
        }
    }
}

#[derive(Clone, Copy, clap::Args)]
pub struct JobsArgument {
    /// The most trials at one time; it never changes the answer [default: what the cores and the RAM allow]
    #[arg(long, value_name = "N", env = variable::JOBS, hide_env = true, value_parser = clap::value_parser!(u16).range(1..=256))]
    jobs: Option<u16>,
}

impl JobsArgument {
    pub fn count(self) -> usize {
        let cores = || std::thread::available_parallelism().map_or(1, |cores| cores.get().min(MOST_JOBS));
        self.jobs.map_or_else(cores, usize::from)
    }
}

#[derive(Clone, Copy, clap::Args)]
pub struct ExtentArguments {
    /// Only N steps in each pass, or `all` to skip nothing [default: the whole run, skipping what has been seen]
    #[arg(long, value_name = "N|all", value_parser = parse_steps)]
    steps: Option<Steps>,
    /// Follow a long run, and measure its data, this many times further [default: 1]
    #[arg(long, value_name = "FACTOR", value_parser = parse_effort, conflicts_with = "steps")]
    effort: Option<f64>,
    #[command(flatten)]
    jobs: JobsArgument,
    /// Show the job's output, and why each stretch of steps ran or was skipped
    #[arg(long)]
    verbose: bool,
}

impl ExtentArguments {
    pub fn is_given(self) -> bool {
        self.steps.is_some() || self.effort.is_some()
    }

    pub fn echo(self) -> Option<fn(&str)> {
        self.verbose.then_some(crate::output::echo)
    }

    pub fn jobs(self) -> usize {
        self.jobs.count()
    }

    pub fn extent(self) -> Extent {
        Extent { steps: self.steps.unwrap_or_default(), effort: self.effort.unwrap_or(1.0) }
    }
}

/// An item of `--with`.
#[derive(Clone, Copy)]
struct With(Option<Package>);

fn parse_package(text: &str) -> Result<With, &'static str> {
    let name = text.trim().to_lowercase().replace('_', "-");
    match Package::ALL.into_iter().find(|package| package.name() == name) {
        None if name != "none" => {
            Err("memfit stands in for flash-attn, xformers and apex; install any other package")
        }
        package => Ok(With(package)),
    }
}

fn parse_samples(text: &str) -> Result<u64, &'static str> {
    let count = text.replace([',', '_'], "").parse().ok().filter(|count| (1..=MOST_SAMPLES).contains(count));
    count.ok_or("give the size of the training set, from 1 to 100,000,000, such as 50000")
}

fn parse_effort(text: &str) -> Result<f64, &'static str> {
    let effort = text.parse().ok().filter(|effort| (0.001..=1e9).contains(effort));
    effort.ok_or("give a factor from 0.001 up, such as 10")
}

fn parse_steps(text: &str) -> Result<Steps, &'static str> {
    match text.parse() {
        Ok(count @ 1..) => Ok(Steps::Count(count)),
        _ if text.eq_ignore_ascii_case("all") => Ok(Steps::All),
        _ => Err("give a number from 1 up, or `all`"),
    }
}

pub fn parse_duration(text: &str) -> Result<Duration, &'static str> {
    let units = [("s", 1.0), ("m", 60.0), ("min", 60.0), ("h", 3600.0)];
    let with_unit = units.iter().find_map(|(unit, seconds)| Some((text.strip_suffix(unit)?, *seconds)));
    let (number, seconds) = with_unit.unwrap_or((text, 1.0));
    (number.trim().parse::<f64>().ok())
        .and_then(|number| Duration::try_from_secs_f64(number * seconds).ok())
        .filter(|duration| !duration.is_zero())
        .ok_or("give a time above zero, such as 90, 90s, 10m or 1h")
}
