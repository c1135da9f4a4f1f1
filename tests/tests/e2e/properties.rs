//! What holds for random rules and random Services.
