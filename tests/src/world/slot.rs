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

pub type Slot = Arc<Vec<File>>;

thread_local! {
    static HELD: RefCell<Weak<Vec<File>>> = const { RefCell::new(Weak::new()) };
}

/// Waits for leave to run a control plane or a VM: one for each core, or `$LAB_SLOTS`, across all processes.
/// A thread's labs share a slot, so that tests with two of them cannot wait for each other.
/// One that runs `alone` takes them all.
pub fn take(alone: bool) -> Result<Slot> {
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
    // Only the first in line looks, or one that needs them all would wait for ever.
    let line = cache.lock_file("slot-line")?;
    line.lock()?;
    let (mut held, needed) = (Vec::new(), if alone { slots.get() } else { 1 });
    loop {
        for number in 0..slots.get() {
            let file = cache.lock_file(&format!("slot-{number}"))?;
            match file.try_lock() {
                Ok(()) => held.push(file),
                Err(TryLockError::WouldBlock) => {}
                Err(TryLockError::Error(error)) => return Err(error.into()),
            }
            if held.len() == needed {
                let slot = Arc::new(held);
                HELD.set(Arc::downgrade(&slot));
                return Ok(slot);
            }
        }
        thread::sleep(Duration::from_millis(100));
    }
}
