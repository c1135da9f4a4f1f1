//! How kube-proxy gets restarted in another mode: the one step that depends on the distribution.

mod exec;
mod label;
mod slot;

#[cfg(test)]
pub(crate) use label::WasSplit;
use proxyshift_handover::SwitchStatus;
use proxyshift_model::{Mode, ProcessId};
pub(crate) use slot::Slot;

use self::{exec::Exec, label::Label};
use crate::{Error, Host};

pub(crate) enum Switch {
    Exec(Exec),
    Label(Box<Label>),
}

impl Switch {
    /// The command, else the label, which only the daemon flips. With `None`, someone else must restart kube-proxy.
    pub fn find(host: &Host, command: Option<&str>, is_restart: bool) -> Result<Option<Switch>, Error> {
        Ok(match command {
            Some(command) => Some(Switch::Exec(Exec::new(command, &host.state))),
            None if host.api.takes_requests && !is_restart => {
                Label::find(host)?.map(Box::new).map(Switch::Label)
            }
            None => None,
        })
    }

    /// Refuses a mode that it cannot bring about.
    pub fn vet(&self, mode: Mode) -> Result<(), Error> {
        if let Switch::Label(label) = self { label.vet(mode) } else { Ok(()) }
    }

    /// Restarts nothing yet. Gives the process that would outlive a crash of ours.
    pub fn prepare(&mut self, mode: Mode, is_way_back: bool) -> Result<Option<ProcessId>, Error> {
        match self {
            Switch::Exec(exec) => exec.prepare(mode, is_way_back),
            Switch::Label(label) => {
                label.due = Some((mode, is_way_back));
                Ok(None)
            }
        }
    }

    pub fn start(&mut self) {
        match self {
            Switch::Exec(exec) => exec.start(),
            Switch::Label(label) => label.start(),
        }
    }

    /// A command cannot be called back.
    pub fn cancel(&mut self) {
        if let Switch::Label(label) = self {
            label.status = None;
        }
    }

    pub fn status(&mut self) -> SwitchStatus {
        match self {
            Switch::Exec(exec) => exec.status(),
            Switch::Label(label) => label.status(),
        }
    }
}
