use std::thread;

pub(crate) fn side_by_side<T: Send, R: Send>(inputs: Vec<T>, work: impl Fn(T) -> R + Sync) -> Vec<R> {
    thread::scope(|scope| {
        let running: Vec<_> = inputs.into_iter().map(|input| scope.spawn(|| work(input))).collect();
        running.into_iter().map(join).collect()
    })
}

pub(crate) fn join<R>(thread: thread::ScopedJoinHandle<'_, R>) -> R {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
