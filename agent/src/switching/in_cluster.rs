//! The daemon's switch: its command, else the label, else none. One that acts takes a slot.

use std::cell::{Cell, OnceCell, RefCell};

use proxyshift_handover::{Error, Event, Exec, Switch, Wait};
use proxyshift_model::{Mode, StoredConfig};

use super::{label::Label, slot::Slot};
use crate::host::Host;

pub struct InCluster<'a> {
    host: &'a Host,
    on_event: &'a dyn Fn(Event<'_>),
    exec: Cell<Option<Exec>>,
    /// Chosen at its first use, so that a handover that is taken up serves before it asks the API.
    chosen: OnceCell<RefCell<Box<dyn Switch + 'a>>>,
    slot: Option<Slot>,
}

impl<'a> InCluster<'a> {
    pub fn new(host: &'a Host, exec: Option<Exec>, on_event: &'a dyn Fn(Event<'_>)) -> InCluster<'a> {
        InCluster {
            host,
            on_event,
            exec: Cell::new(exec),
            chosen: OnceCell::new(),
            slot: Some(Slot::default()),
        }
    }

    fn chosen(&self) -> &RefCell<Box<dyn Switch + 'a>> {
        self.chosen.get_or_init(|| RefCell::new(self.choose()))
    }

    fn choose(&self) -> Box<dyn Switch + 'a> {
        if let Some(exec) = self.exec.take() {
            return Box::new(exec);
        }
        match Label::find(self.host) {
            Ok(Some(label)) => Box::new(label),
            Ok(None) => Box::new(Wait),
            Err(error) => {
                let text = format!("Caution: the label switch cannot be used ({error}).");
                (self.on_event)(Event::Notice(&text));
                Box::new(Wait)
            }
        }
    }
}

impl Switch for InCluster<'_> {
    fn acts(&self) -> bool {
        self.chosen().borrow().acts()
    }

    fn vet(&mut self, mode: Mode) -> Result<Option<StoredConfig>, Error> {
        self.chosen().borrow_mut().vet(mode)
    }

    fn reserve(&mut self) -> Result<Option<String>, Error> {
        let acts = self.acts();
        self.slot.as_mut().filter(|_| acts).map_or(Ok(None), |slot| slot.claim(self.host))
    }

    fn release(&mut self) {
        if self.chosen.get().is_some_and(|switch| switch.borrow().acts())
            && let Some(mut slot) = self.slot.take()
        {
            slot.release(self.host);
        }
    }

    fn request(&mut self, mode: Mode) -> Result<Option<i32>, Error> {
        self.chosen().borrow_mut().request(mode)
    }

    fn is_done(&mut self) -> Result<bool, Error> {
        self.chosen().borrow_mut().is_done()
    }
}

impl Drop for InCluster<'_> {
    fn drop(&mut self) {
        self.release();
    }
}
