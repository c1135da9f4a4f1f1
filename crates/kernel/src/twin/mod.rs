//! A copy of this network namespace in a new one, from which no packet can leave.
//!
//! An [`Image`] is read once, and any number of [`Twin`]s are built from it. A twin has no name and no
//! mount, so it ends with its last descriptor, also when the process is killed.

mod devices;
mod network;
mod program;
mod rulesets;
mod sysctls;
mod trace;

use std::{fs::File, marker::PhantomData, panic, thread};

pub use devices::Device;
pub use network::{Interface, Network, Route};
use nix::sched::{CloneFlags, setns, unshare};
pub use program::{Program, Running};
use rulesets::Rulesets;
use serde::{Deserialize, Serialize};
pub use trace::{Hit, Tracer};

use crate::{
    Error, Pruning,
    netlink::{Messages, Socket},
    nftables::{Batch, Connection},
    ruleset::TableId,
};

/// A bundle stores one, so its fields are a stored format.
#[derive(Serialize, Deserialize)]
pub struct Image {
    pub network: Network,
    rulesets: Rulesets,
}

pub struct Twin {
    namespace: File,
    devices: Vec<Device>,
    /// Those that the kernel would not take, each with the reason.
    pub missing_routes: Vec<String>,
}

/// Proof that this thread is in a twin, where anything may be changed.
pub struct Inside<'a> {
    pub devices: &'a [Device],
    _this_thread_only: PhantomData<*const ()>,
}

impl Image {
    /// `snapshot` lists what there is to copy.
    pub fn read(network: Network, snapshot: &crate::Snapshot, pruning: &dyn Pruning) -> Result<Image, Error> {
        Ok(Image { rulesets: Rulesets::read(snapshot, &network, pruning)?, network })
    }

    /// The rules and sets as the kernel encodes them, comments included.
    pub fn bytes_mut(&mut self) -> impl Iterator<Item = &mut [u8]> {
        self.rulesets.bytes_mut()
    }
}

impl Twin {
    pub fn build(image: &Image) -> Result<Twin, Error> {
        in_new_namespace(|| {
            let path = "/proc/thread-self/ns/net";
            let namespace = File::open(path).map_err(|cause| Error::io(format!("open {path}"), &cause))?;
            let (devices, missing_routes) = image.network.build()?;
            image.rulesets.build()?;
            Ok(Twin { namespace, devices, missing_routes })
        })
    }

    /// Runs `work` on a thread of its own, so that the caller's never changes its namespace.
    pub fn enter<T: Send, E: Send + From<Error>>(
        &self,
        work: impl FnOnce(&Inside<'_>) -> Result<T, E> + Send,
    ) -> Result<T, E> {
        on_another_thread(|| {
            setns(&self.namespace, CloneFlags::CLONE_NEWNET)
                .map_err(|errno| Error::Kernel { action: "enter the twin".into(), errno })?;
            work(&Inside { devices: &self.devices, _this_thread_only: PhantomData })
        })
    }
}

impl Inside<'_> {
    /// Empties the twin's conntrack table.
    pub fn forget_connections(&self) -> Result<(), Error> {
        const CONNTRACK: u8 = 1;
        const DELETE: u8 = 2;
        if !crate::conntrack::is_loaded() {
            return Ok(());
        }
        let mut request = Messages::default();
        request.netfilter(CONNTRACK, DELETE, 0, 0);
        Socket::netfilter()?.execute_all("empty the twin's conntrack table", &request, &[])
    }

    pub fn delete_table(&self, table: &TableId) -> Result<(), Error> {
        let mut batch = Batch::default();
        batch.delete_table(table);
        Connection::open()?.commit(&mut batch.seal(), None)
    }

    /// Each rule is named by its chain and its handle.
    pub fn delete_rules(&self, table: &TableId, rules: &[(&str, u64)]) -> Result<(), Error> {
        rulesets::delete_rules(table, rules)
    }
}

pub(crate) fn in_new_namespace<T: Send>(work: impl FnOnce() -> Result<T, Error> + Send) -> Result<T, Error> {
    on_another_thread(|| {
        unshare(CloneFlags::CLONE_NEWNET)
            .map_err(|errno| Error::Kernel { action: "make a scratch network namespace".into(), errno })?;
        work()
    })
}

fn on_another_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join()).unwrap_or_else(|cause| panic::resume_unwind(cause))
}
