//! What to do next, which follows from the cause.

use crate::message::{Form, Message};
use crate::rows::{Context, Explains};
use crate::{Cause, Framework, Memory};

pub fn with_figures(text: &str, message: &Message) -> String {
    text.replace("{tokens}", &message.tokens.unwrap_or(0).to_string())
}

/// Those of the message's own row, or of the program that the job ran under, or the cause's.
pub fn of(cause: Cause, message: &Message, contexts: &[(&Context, u64)]) -> Vec<String> {
    let of_row =
        message.wording.filter(|row| row.cause.unwrap_or(Cause::Unknown) == cause).map(|row| &row.steps);
    let is_full = matches!(cause, Cause::LiveTensors | Cause::Unknown) && message.memory == Memory::Gpu;
    let program = contexts.iter().find(|(context, _)| is_full && context.explains == Some(Explains::Steps));
    match of_row.filter(|steps| !steps.is_empty()).or(program.map(|(context, _)| &context.steps)) {
        Some(steps) => steps.iter().map(|step| with_figures(step, message)).collect(),
        None => general(cause, message).into_iter().map(str::to_owned).collect(),
    }
}

fn general(cause: Cause, message: &Message) -> Vec<&'static str> {
    const SMALLER: &str =
        "Lower the batch size or the sequence length, or use mixed precision or checkpointing.";
    const LOOK: &str =
        "Look at the card while the job runs (`memfit top`, or the vendor's tool) for other processes.";
    const EXPLAIN: &str = "`memfit explain -- COMMAND` shows what holds the memory, and needs no GPU.";
    const FIT: &str = "`memfit fit -- COMMAND --batch-size {batch}` finds the largest batch that fits.";
    const HOST: &str =
        "For a PyTorch job, `memfit explain -- COMMAND` gives the RAM and /dev/shm that it needs.";
    let has_dry_run = message.framework == Framework::PyTorch && message.memory == Memory::Gpu;
    let mut steps = match (cause, message.framework, message.memory) {
        (Cause::SingleAllocation, ..) => vec![
            "Check the shapes at the traceback's last line for an unintended broadcast or a wrong size. \
             If they are right, compute it in chunks.",
        ],
        (Cause::SharedMemory, ..) => vec![
            "Enlarge it: `docker run --shm-size=8g` or `--ipc=host`, or in Kubernetes an `emptyDir` with \
             `medium: Memory` at /dev/shm.",
            "If you cannot, use fewer loader workers, or `num_workers=0`.",
        ],
        (Cause::PinnedMemory, ..) => vec![
            "Pin less: set `pin_memory=False` in the loader or the offload settings. Windows and WSL allow only \
             a part of RAM to be pinned.",
        ],
        (Cause::HostMemory, ..) | (_, _, Memory::Host) => vec![
            "This is host RAM, so a larger GPU will not help. Load less at once, use fewer loader workers, \
             or raise the job's RAM limit.",
        ],
        (Cause::Fragmentation, Framework::PyTorch, Memory::Gpu) => vec![
            "Set `PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True` (on ROCm, `PYTORCH_HIP_ALLOC_CONF`). \
             If the job sets that variable or `PYTORCH_ALLOC_CONF` already, add it there after a comma, since PyTorch \
             reads only one. \
             `empty_cache()` will not help: PyTorch tried that before it failed.",
        ],
        (Cause::Fragmentation, Framework::TensorFlow, Memory::Gpu) => {
            vec!["Set `TF_GPU_ALLOCATOR=cuda_malloc_async`."]
        }
        (Cause::Fragmentation, Framework::Jax, Memory::Gpu) => {
            vec!["Keep preallocation on, or set `XLA_PYTHON_CLIENT_ALLOCATOR=platform`, which is slower."]
        }
        (Cause::Fragmentation, ..) => {
            vec!["Pad inputs to a few fixed shapes, so that freed blocks can be used again."]
        }
        (Cause::Capped, ..) => vec![
            "Raise the fraction given to `set_per_process_memory_fraction` or in the allocator's variable \
             (`PYTORCH_CUDA_ALLOC_CONF` or `PYTORCH_ALLOC_CONF`), \
             or lower the batch size to stay within it.",
        ],
        (Cause::OtherProcess, ..) => vec![
            "Find the holder with `memfit top` or the vendor's tool. Stop it, or choose another card with \
             `CUDA_VISIBLE_DEVICES`.",
            "TensorFlow and JAX take most of a card once they start, even inside this process.",
        ],
        (Cause::Unknown, _, Memory::Gpu | Memory::Xpu | Memory::Npu) => vec![LOOK, SMALLER],
        (Cause::LiveTensors | Cause::Unknown | Cause::KvCache | Cause::NotMemory, ..) => vec![SMALLER],
    };
    match (cause, message.framework, message.memory) {
        (Cause::HostMemory, ..) if matches!(message.form, Form::Kill | Form::Signal) => {
            steps.extend([
                "`dmesg`, or the scheduler's record of the job, tells whether RAM was the reason.",
                HOST,
            ]);
        }
        (Cause::HostMemory | Cause::SharedMemory, Framework::Host, _) => steps.push(HOST),
        (Cause::LiveTensors, ..) if has_dry_run => steps.extend([FIT, EXPLAIN]),
        (Cause::Fragmentation | Cause::Unknown, ..) if has_dry_run => steps.push(EXPLAIN),
        (Cause::LiveTensors | Cause::Unknown, Framework::Jax, Memory::Gpu) => {
            steps.push("JAX takes 75% of the card unless `XLA_PYTHON_CLIENT_MEM_FRACTION` says more.");
        }
        (Cause::LiveTensors | Cause::SingleAllocation, ..) if message.total_is_pool => steps.push(
            "The limit is what the allocator took at its start. If it is far below the card's size, \
             another process was there first.",
        ),
        (Cause::Unknown, Framework::TensorFlow, Memory::Gpu) => {
            steps
                .push("Give the whole log if there is more: the `Limit` and `InUse` lines settle the cause.");
        }
        _ => {}
    }
    steps
}
