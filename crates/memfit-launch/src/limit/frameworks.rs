//! The variables that make TensorFlow and JAX size themselves to a share. The user's own values stand.

use std::ffi::OsStr;

use memfit_device::MIB;

use crate::Environment;

/// `usable_bytes` is the limit without the overhead.
pub fn add_defaults(environment: &mut Environment, limit_bytes: u64, usable_bytes: u64) {
    let usable_mib = usable_bytes / MIB;
    // Left outside the framework's pool, for the libraries that allocate for themselves.
    // TensorFlow's own reserve is sized for a whole card, and can be more than a share.
    let reserve_mib = (usable_mib / 16).clamp(1, 64);
    environment.set_default("TF_DEVICE_MIN_SYS_MEMORY_IN_MB", &reserve_mib.to_string());
    // With a pool that grows, the job's other processes find room, and its peak says what it needed.
    environment.set_default("TF_FORCE_GPU_ALLOW_GROWTH", "true");
    environment.set_default("XLA_PYTHON_CLIENT_PREALLOCATE", "false");
    // Trying out convolutions takes scratch from the pool, which never gives it back.
    environment.set_default("TF_CUDNN_WORKSPACE_LIMIT_IN_MB", &(usable_mib / 8).clamp(1, 4096).to_string());

    // JAX refuses to start if both of its names for this are set. Every version knows the older one.
    if !environment.0.contains_key(OsStr::new("XLA_CLIENT_MEM_FRACTION")) {
        let fraction = usable_bytes.saturating_sub(reserve_mib * MIB) as f64 / limit_bytes as f64;
        environment.set_default("XLA_PYTHON_CLIENT_MEM_FRACTION", &format!("{:.4}", fraction.max(0.0001)));
    }
}
