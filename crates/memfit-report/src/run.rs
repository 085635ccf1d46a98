//! What a real run used, against its limits.

use std::fmt;

use memfit_device::Size;
use serde::Serialize;

use crate::ErrorReport;
use crate::pool::HostReport;
use crate::text::counted;

#[derive(Debug, Default, Serialize)]
pub struct RunReport {
    /// The job's own. `None` if a signal ended it, or it never started.
    pub exit_code: Option<i32>,
    pub signal: Option<i32>,
    pub devices: Vec<DeviceUse>,
    pub host: Option<HostReport>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<ErrorReport>,
}

#[derive(Debug, Serialize)]
pub struct DeviceUse {
    /// The card's number in `nvidia-smi`.
    pub device: u32,
    pub name: String,
    pub uuid: String,
    pub limit_bytes: Option<u64>,
    /// For each process with a context.
    pub overhead_bytes: u64,
    /// Of all the job's processes together, with their overhead.
    pub peak_bytes: u64,
    pub refusals: u64,
}

impl fmt::Display for DeviceUse {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "card {} ({}): peak {}", self.device, self.name, Size(self.peak_bytes))?;
        if let Some(limit) = self.limit_bytes {
            write!(out, " of a limit of {}", Size(limit))?;
        }
        if self.overhead_bytes > 0 {
            write!(out, ", with {} for each process's context", Size(self.overhead_bytes))?;
        }
        if self.refusals > 0 {
            write!(out, "; the limit refused {}", counted(self.refusals, "allocation"))?;
        }
        Ok(())
    }
}
