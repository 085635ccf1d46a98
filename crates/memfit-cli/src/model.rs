//! `memfit model`: its flags.

use std::ffi::OsString;
use std::time::Duration;

use memfit_engine::model::{Request, Task, ask};
use memfit_engine::{Failure, Job};

use crate::exit::Exit;
use crate::fit::{parse_fraction, tell};
use crate::job::{CardArguments, JobsArgument, parse_duration};
use crate::output::{self, Format};
use crate::terminal::Terminal;

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  memfit model Qwen/Qwen2.5-7B --gpu rtx-4090\n  \
    memfit model Qwen/Qwen2.5-7B --task qlora --length 4096 --script > finetune.py")]
pub struct Arguments {
    /// A model on the Hugging Face Hub, or a folder with its config.json
    #[arg(value_name = "NAME")]
    model: String,
    /// The rows to give, of generate, lora, qlora and full [default: all]
    #[arg(long, value_name = "TASKS", value_delimiter = ',', value_parser = parse_task)]
    task: Vec<Task>,
    /// The tokens in each sample
    #[arg(long, value_name = "N", default_value = "1024", value_parser = clap::value_parser!(u64).range(8..=1 << 24))]
    length: u64,
    /// Print the script of one --task, and run nothing
    #[arg(long, conflicts_with = "json")]
    script: bool,
    /// The share of the card to stay within [default: 0.9]
    #[arg(long, value_parser = parse_fraction)]
    fraction: Option<f64>,
    /// The Python that has torch, Transformers, PEFT and bitsandbytes [default: memfit's own]
    #[arg(long, value_name = "PATH", overrides_with = "python")]
    python: Option<OsString>,
    /// Give up after this long in all, such as 90, 90s, 10m or 1h
    #[arg(long, value_name = "SECONDS", value_parser = parse_duration)]
    timeout: Option<Duration>,
    /// Run even where the kernel cannot protect your files
    #[arg(long)]
    unprotected: bool,
    #[command(flatten)]
    jobs: JobsArgument,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    card: CardArguments,
}

fn parse_task(text: &str) -> Result<Task, &'static str> {
    let named = Task::ALL.into_iter().find(|task| task.name().eq_ignore_ascii_case(text.trim()));
    named.ok_or("give some of generate, lora, qlora and full")
}

pub fn run(arguments: &Arguments) -> Result<Exit, Failure> {
    let &Arguments { ref model, length, fraction, timeout, unprotected, format, .. } = arguments;
    let is_asked = |task: &Task| arguments.task.is_empty() || arguments.task.contains(task);
    let tasks: Vec<Task> = Task::ALL.into_iter().filter(is_asked).collect();
    if arguments.script {
        let [task] = tasks[..] else {
            return Err(Failure::usage("--script prints one script; add one task, as in --task qlora"));
        };
        output::print(&task.script(model, length));
        return Ok(Exit::Done);
    }
    let mut job = Job { timeout, jobs: arguments.jobs.count(), ..arguments.card.job() };
    (job.policy.no_weights, job.policy.unprotected) = (true, unprotected);
    let python = arguments.python.clone().unwrap_or_else(|| "python3".into());
    let request = Request { model: model.clone(), tasks, length, fraction, python };
    tell(ask(&job, &request, &Terminal::default()), format)
}
