use std::{
    cell::RefCell,
    env,
    fs::{File, TryLockError},
    num::NonZero,
    sync::{Arc, Weak},
    thread,
    time::Duration,
};

use anyhow::{Context, Result};

use crate::provision::Cache;

thread_local! {
    static HELD: RefCell<Weak<File>> = const { RefCell::new(Weak::new()) };
}

/// Waits for leave to run a control plane or a VM: one for each core, or `$LAB_SLOTS`, across all processes.
/// A thread's labs share a slot, so that tests with two of them cannot wait for each other.
pub fn take() -> Result<Arc<File>> {
    if let Some(slot) = HELD.with_borrow(Weak::upgrade) {
        return Ok(slot);
    }
    let slots: NonZero<usize> = match env::var("LAB_SLOTS") {
        Ok(text) => {
            text.trim().parse().with_context(|| format!("LAB_SLOTS={text:?} is not a number above 0"))?
        }
        Err(_) => thread::available_parallelism()?,
    };
    let cache = Cache::open()?;
    loop {
        for number in 0..slots.get() {
            let file = cache.lock_file(&format!("slot-{number}"))?;
            match file.try_lock() {
                Ok(()) => {
                    let slot = Arc::new(file);
                    HELD.set(Arc::downgrade(&slot));
                    return Ok(slot);
                }
                Err(TryLockError::WouldBlock) => {}
                Err(TryLockError::Error(error)) => return Err(error.into()),
            }
        }
        thread::sleep(Duration::from_millis(100));
    }
}
