//! Turns what the probe recorded into a trace.
