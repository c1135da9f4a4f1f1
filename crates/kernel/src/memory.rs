//! This process's own memory.

/// Gives freed memory back. glibc otherwise keeps what the largest scan needed.
#[allow(unsafe_code)]
pub fn release_unused() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes no pointer, and locks each arena that it works on.
    unsafe {
        libc::malloc_trim(0);
    }
}
