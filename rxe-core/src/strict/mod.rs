//! Strict mode: as unforgiving as hardware, and reporting the misuse that hardware lets go unseen.

mod audit;
mod uses;

pub(crate) use audit::{Audit, Receipt};
pub(crate) use uses::Uses;
