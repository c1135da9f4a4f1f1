//! What the worker thread is told.

use proxyshift_handover::Event;
use proxyshift_model::Status;

use crate::requests::handover::Ending;

pub enum Message {
    /// The request annotation has a new value. `shown` is the status that the Node carried with it.
    Request {
        value: String,
        asked_by: Option<String>,
        shown: Option<Box<Status>>,
    },
    Progress(Event),
    /// The runner's handover has ended.
    Finished(Box<Ending>),
    Stop,
}
