//! Tables, chains and rules in one form, whether they came from nf_tables or from x_tables.

mod display;
mod rule;
mod set;
mod table;

pub use rule::{Action, CtStates, Effect, Field, Interface, Lookup, Match, Rule, Test};
pub use set::{Element, Set, Value};
pub use table::{Base, Chain, ChainKind, Hook, Table, TableFamily, TableId};
