//! cuDNN's workspaces. From 9.8 on, the real library lists its plans for a card that it is only told about.
//!
//! It exports the same names as the null GPU, so it cannot run in the job. The null GPU [asks](ask) the
//! launcher's [`Service`], which remembers answers and has a process of its own [answer](answer_until_closed)
//! new questions. Where that gives nothing, there is a [`formula`].

mod formula;
mod graph;
mod kept;
mod real;
mod service;

pub use formula::formula;
pub use graph::{Answer, Node, Plan, Question, Value, attribute, kind};
pub use real::answer_until_closed;
pub use service::{Service, ask};
