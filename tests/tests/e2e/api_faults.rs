//! The agent, when the API server or the cluster misbehaves.
