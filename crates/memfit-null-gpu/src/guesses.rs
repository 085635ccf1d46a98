//! What the null GPU has to assume. Each guess reaches the user as a caveat, once a job depends on it.

use crate::process::process;

pub struct Guess {
    code: &'static str,
    message: &'static str,
}

impl Guess {
    pub fn note(&self) {
        self.note_about("");
    }

    /// Starts the message with its subject.
    pub fn note_about(&self, subject: &str) {
        let mut guessed = process().guessed.lock();
        if !guessed.contains(&self.code) {
            guessed.push(self.code);
            let _ = process().card.note_guess(self.code, &[subject, self.message].concat());
        }
    }
}

pub const CUDNN_NO_WORKSPACE: Guess = Guess {
    code: "cudnn-workspace",
    message: "cuDNN's convolutions were taken to need no workspace. On a real card they take some, \
              and more under autotuning (cudnn.benchmark, TensorFlow, JAX); --workspace SIZE allows for it.",
};
pub const CUDNN_GIVEN_WORKSPACE: Guess = Guess {
    code: "cudnn-workspace",
    message: "Each cuDNN convolution was taken to ask for the size given by --workspace. \
              On a real card the size depends on the algorithm that cuDNN picks.",
};
pub const CUDNN_ATTENTION: Guess = Guess {
    code: "cudnn-attention",
    message: "cuDNN's attention was taken to need no workspace. \
              On a real card its backward pass takes some, for one layer at a time.",
};
pub const CUDNN_CTC: Guess =
    Guess { code: "cudnn-ctc", message: "cuDNN's CTC loss was taken to need no workspace." };
pub const CUDNN_RNN: Guess = Guess {
    code: "cudnn-rnn",
    message: "The workspace and saved activations of cuDNN's recurrent layers are estimated from their shapes.",
};
pub const CUFFT: Guess = Guess {
    code: "cufft-workspace",
    message: "cuFFT was taken to need no workspace. On a real card it can take several times its input.",
};
pub const CUSOLVER: Guess = Guess {
    code: "cusolver-workspace",
    message: "cuSOLVER (linear algebra) was taken to need no workspace. \
              On a real card it can take several times its input.",
};
pub const CUSPARSE: Guess = Guess {
    code: "cusparse-workspace",
    message: "cuSPARSE was taken to need no workspace, and its sparse results to be empty.",
};
pub const NCCL: Guess =
    Guess { code: "nccl-buffers", message: "NCCL's own buffers on the card are not counted." };
pub const DRIVER_POOL: Guess = Guess {
    code: "driver-pool",
    message: "The driver's memory pool (cudaMallocAsync) was taken to have no fragmentation.",
};
pub const MANAGED_MEMORY: Guess = Guess {
    code: "managed-memory",
    message: "Managed memory is not counted, since the driver can move it to the host.",
};
pub const SHARED_MEMORY: Guess = Guess {
    code: "shared-device-memory",
    message: "Device memory shared between processes is counted once, and reads as zeros in the receiver.",
};
pub const DEVICE_LOOP: Guess = Guess {
    code: "device-loop",
    message: "A loop whose condition is computed on the card was ended after 1,000 turns.",
};
pub const OWN_RUNTIME: Guess = Guess {
    code: "own-cuda-runtime",
    message: " runs a CUDA runtime of its own, which cannot start on the null GPU. \
              Its CUDA calls failed, and the memory that they would take is not counted.",
};
