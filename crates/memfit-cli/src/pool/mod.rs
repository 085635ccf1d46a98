//! The flags that put a job on memfit's pool.

mod accounts;
mod leaks;
mod real_run;

use memfit_launch::{CardSpec, Session};
use memfit_trace::Caveat;

use crate::card::{CardArguments, ChosenCard};
use crate::failure::Failure;
use crate::job::JobArguments;
use crate::output::note;
pub use real_run::PoolArguments;

const UNTESTED: &str = "--allocator memfit has run on the null GPU only, and is untested on a real card.";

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

    fn warn(self) {
        if self.is_memfit() {
            note(&format!("warning: {UNTESTED}"));
        }
    }

    /// For an answer, whose reader may not have seen the warning.
    pub fn caveat(self) -> Option<Caveat> {
        self.is_memfit().then(|| Caveat::new("allocator-untested", UNTESTED))
    }

    pub fn session(self, job: &JobArguments, card: &CardSpec) -> Result<Session, Failure> {
        let mut session = job.session(card)?;
        if self.is_memfit() {
            session.use_cuda_pool()?;
        }
        self.warn();
        Ok(session)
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
    pub allocator: AllocatorArgument,
}

impl DeviceArguments {
    pub fn is_cpu(self) -> bool {
        self.device == Device::Cpu
    }

    /// The card, or with `--device cpu` the host's RAM in a card's place.
    pub fn choose(self, card: &CardArguments) -> Result<ChosenCard, Failure> {
        if !self.is_cpu() {
            return card.choose();
        }
        if self.allocator.is_memfit() {
            let message =
                "--allocator is for CUDA, and --device cpu always uses memfit's pool; leave one out";
            return Err(Failure::bad_input("usage", message));
        }
        card.choose_host()
    }

    /// With `--device cpu`, its trials are real runs, and what a card would have free is their limit.
    pub fn session(self, job: &JobArguments, card: &CardSpec) -> Result<Session, Failure> {
        let mut session = self.allocator.session(job, card)?;
        if self.is_cpu() {
            session.use_host_pool()?;
        }
        Ok(session)
    }
}
