//! Feeds any bytes to every reader, and whatever they accept to the analysis. Nothing may panic, and sums must hold.

#![no_main]

use std::io::Write;

use flate2::{Compression, write::GzEncoder};
use memfit_trace::Input;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    // Mutations would never get past a saved trace's checksum, so bare sections are wrapped up as one.
    if data.starts_with(b"HEAD") {
        let mut file =
            GzEncoder::new([memfit_trace::MAGIC, &1u32.to_le_bytes()].concat(), Compression::none());
        file.write_all(data).unwrap();
        read(&file.finish().unwrap());
    } else {
        read(data);
    }
});

fn read(data: &[u8]) {
    match memfit_trace::open(data) {
        Ok(Input::Trace(trace)) => {
            let explanation = memfit_analysis::explain::explain(&trace);
            for device in &explanation.devices {
                assert_eq!(device.categories.total(), device.peaks.peak_requested_bytes);
                assert_eq!(
                    device.by_line.iter().map(|row| row.bytes).sum::<u64>(),
                    device.categories.total()
                );
            }
            assert!(memfit_analysis::explain::compare(&explanation, &explanation).new_findings.is_empty());
        }
        Ok(Input::Other(log)) => drop(memfit_error_log::diagnose(&log)),
        Err(error) => assert!(!error.to_string().is_empty()),
    }
}
