use std::time::Duration;

use nix::{
    sys::{
        resource::{UsageWho, getrusage},
        time::TimeValLike,
    },
    time::{ClockId, clock_gettime},
    unistd::getpid,
};

/// The CPU time of the worker, of the threads that it starts, and of the children that have ended.
///
/// The main thread is left out: it serves HTTP, and a busy port must not put scans off.
pub fn spent_working() -> nix::Result<Duration> {
    let serving = Duration::from(clock_gettime(main_thread_clock())?);
    let threads = Duration::from(clock_gettime(ClockId::CLOCK_PROCESS_CPUTIME_ID)?);
    let children = getrusage(UsageWho::RUSAGE_CHILDREN)?;
    let micros = (children.user_time() + children.system_time()).num_microseconds();
    Ok(threads.saturating_sub(serving) + Duration::from_micros(micros.unsigned_abs()))
}

/// Linux names a thread's clock by its inverted id, above three bits that say "one thread's run time".
fn main_thread_clock() -> ClockId {
    ClockId::from_raw((!getpid().as_raw() << 3) | 0b110)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_threads_work_counts() {
        let (before, work) = (spent_working().unwrap(), Duration::from_millis(40));
        let own_time = || Duration::from(clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).unwrap());
        std::thread::spawn(move || while own_time() < work {}).join().unwrap();
        assert!(spent_working().unwrap() >= before + work / 2);
    }
}
