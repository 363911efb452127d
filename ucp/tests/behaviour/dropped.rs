//! Receives that are dropped.
