//! Failures that operators have reported, rebuilt on a real kernel.
