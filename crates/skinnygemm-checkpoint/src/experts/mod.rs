//! The experts of a model. Readers give a [`Layer`](crate::Layer) for each matrix, and here those are gathered.

mod expert_layer;
mod naming;
mod reading;
mod stack;

pub use self::expert_layer::ExpertLayer;
pub(crate) use self::naming::{Found, interleaves, top_k_of};
pub use self::stack::Stack;
