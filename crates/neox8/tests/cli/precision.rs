//! Precision monitoring.
