//! Strict mode: as unforgiving as hardware, and reporting the misuse that hardware lets go unseen.

mod audit;
mod misuse;
mod read_depth;
mod uses;

pub(crate) use audit::{Audit, Receipt};
pub use misuse::Misuse;
pub(crate) use uses::Uses;
