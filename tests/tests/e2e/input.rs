//! Input that is untidy, hostile or too large.
