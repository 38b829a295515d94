//! The verbs, much as libibverbs has them. The C ABI is a translation of this module.
//!
//! Each object keeps alive those that it was made from, and is destroyed when it is dropped. All
//! may be used from any thread. In a forked child, inherited objects answer queries, and their
//! other verbs fail with `EIO`; the child may open the device afresh. No lock of the device's is held
//! while a program's code runs, so any verb may be called anywhere.
//!
//! Posting is safe here too, since a [`Buffer`] lives as long as any region of it and is never lent
//! as a slice. But nothing keeps a program from changing one that is posted, as [`Connection`] does.
//! `examples/datagram.rs` goes through the steps.
//!
//! [`Connection`]: crate::Connection

mod advice;
mod ah;
mod context;
mod cq;
mod debug;
mod device;
mod mr;
mod pd;
mod qp;
mod send_queue;
mod srq;

pub use ah::AddressHandle;
pub(crate) use context::inherited;
pub use context::{Context, DeviceMemory, PortAttr};
pub use cq::{CompletionChannel, Cq};
pub use device::Device;
pub use mr::{FastRegion, MemoryRegion, MemoryWindow};
pub use pd::Pd;
pub use qp::{Qp, QpInit};
pub use rxe_core::{
    Access, AddressVector, Atomic, Bind, Completion, CompletionKind, Counters, Destination, EventKind, Extra,
    Flush, Limits, Lkey, Mapping, Mtu, Operation, Payload, Psn, QpAttr, QpCapacity, QpChange, QpState,
    QpType, Qpn, RecvWr, RemoteAddress, Rkey, SendFlags, SendWr, Sge, SrqAttr, Status, Target, WindowType,
};
pub use send_queue::SendQueue;
pub use srq::{Srq, Xrcd};
pub use urxe_runtime::os::AsyncEvent;

pub use crate::buffer::Buffer;
