//! The process's one tokio runtime. Any thread may block on it, and the first that does also drives it.

use std::{
    sync::{LazyLock, Once},
    thread,
};

use tokio::{
    runtime::{Builder, Runtime},
    task::JoinHandle,
};

/// It is never dropped, so a name lookup that hangs cannot hold up the exit.
static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    Builder::new_current_thread().enable_all().build().expect("there are descriptors left for a runtime")
});

/// Must not be called from a task.
pub fn block_on<F: Future>(work: F) -> F::Output {
    RUNTIME.block_on(work)
}

/// For work that must go on while its caller is busy with the kernel.
pub(crate) fn spawn(work: impl Future<Output = ()> + Send + 'static) -> JoinHandle<()> {
    static DRIVER: Once = Once::new();
    let drive = || block_on(std::future::pending::<()>());
    DRIVER.call_once(|| drop(thread::Builder::new().name("runtime".into()).spawn(drive)));
    RUNTIME.spawn(work)
}
