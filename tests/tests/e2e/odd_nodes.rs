//! Nodes that lack something.
