//! `kill -9` before each change that a command makes, and a reboot.
