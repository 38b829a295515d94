//! The verbs, much as libibverbs has them. The C ABI is a translation of this module.
//!
//! | libibverbs | Here |
//! |---|---|
//! | `ibv_open_device`, `ibv_query_port` | [`Context::open`], [`Context::port`] |
//! | `ibv_alloc_pd`, `ibv_create_cq` | [`Context::create_pd`], [`Context::create_cq`] |
//! | `ibv_reg_mr` | [`Pd::register`] |
//! | `ibv_create_qp`, `ibv_modify_qp` | [`Pd::create_qp`], [`Qp::modify`] |
//! | `ibv_create_srq`, `ibv_create_ah` | [`Pd::create_srq`], [`Pd::create_address_handle`] |
//! | `ibv_post_send`, `ibv_post_recv` | [`Qp::post_send`] or [`Qp::send_queue`], [`Qp::post_recv`] |
//! | `ibv_poll_cq`, `ibv_resize_cq` | [`Cq::poll`], [`Cq::resize`] |
//! | `ibv_req_notify_cq`, `ibv_get_cq_event` | [`Cq::arm`], [`CompletionChannel::next_event`] |
//! | `ibv_destroy_*`, `ibv_dereg_mr` | Dropping the object |
//!
//! Each object keeps alive those that it was made from, and may be used from any thread. No lock of the device's
//! is held while a program's code runs, so any verb may be called anywhere. In a forked child, inherited objects
//! answer queries, and their other verbs fail with `EIO`; the child may open the device afresh.
//!
//! Posting is safe, since a [`Buffer`] lives as long as any region of it and is never lent as a slice. But
//! unlike a [`Connection`], these types do not keep a program from changing a buffer that is posted.
//!
//! # Connecting two QPs, and sending a message
//!
//! Both ends are in one process here. Two processes would swap their addresses and QP numbers, or leave that to
//! [`cm`](crate::cm).
//!
//! ```
//! use urxe::verbs::*;
//!
//! let mut config = urxe::Config::default();
//! config.udp_port = 0; // any free port, so that tests can run side by side
//! let context = Context::open(&config)?;
//! let (pd, cq) = (context.create_pd()?, context.create_cq(16, None, 0)?);
//!
//! let capacity =
//!     QpCapacity { max_send_wr: 4, max_recv_wr: 4, max_send_sge: 1, max_recv_sge: 1, max_inline_data: 0 };
//! let init = QpInit::new(QpType::Rc, &cq, capacity);
//! let (sender, receiver) = (pd.create_qp(&init)?, pd.create_qp(&init)?);
//!
//! // GID index 1 is the device's IPv4 address.
//! let address = AddressVector::new(context.port()?.gids[1], 1);
//! for (qp, peer) in [(&sender, &receiver), (&receiver, &sender)] {
//!     qp.modify(&QpChange::to(QpState::Init).pkey_index(0).port(1).access(Access::empty()))?;
//!     let path = QpChange::to(QpState::Rtr).address(address).path_mtu(Mtu::Mtu1024).dest_qpn(peer.qpn());
//!     qp.modify(&path.rq_psn(Psn::new(0)).max_dest_rd_atomic(1).min_rnr_timer(12))?;
//!     let retries = QpChange::to(QpState::Rts).timeout(18).retry_count(7).rnr_retry(7);
//!     qp.modify(&retries.sq_psn(Psn::new(0)).max_rd_atomic(1))?;
//! }
//!
//! // The message is at offset 0 of one buffer, and the receive at offset 64.
//! let memory = Buffer::new(128)?;
//! let region = pd.register(&memory, Access::LOCAL_WRITE)?;
//! memory.write(0, b"hello")?;
//! receiver.post_recv(RecvWr { wr_id: 1, sges: &[region.sge(64, 64)] })?;
//! sender.post_send(SendWr::new(2, Operation::Send(Extra::None), &[region.sge(0, 5)]))?;
//!
//! let mut completions = Vec::new();
//! while completions.len() < 2 {
//!     cq.poll_with(2, |completion| completions.push(completion))?;
//! }
//! assert!(completions.iter().all(|completion| completion.status == Status::Success));
//! let mut message = [0; 5];
//! memory.read(64, &mut message)?;
//! assert_eq!(&message, b"hello");
//! # Ok::<(), urxe::Error>(())
//! ```
//!
//! The next examples start from a `context` and a `pd`. Their `connected_pair` does the steps above, with
//! `REMOTE_ACCESS` (READs, WRITEs and atomics) allowed on both QPs.
//!
//! # WRITE, atomics and READ
//!
//! The target only registers its memory. It posts nothing, and gets no completion.
//!
//! ```
//! # mod setup { include!(concat!(env!("CARGO_MANIFEST_DIR"), "/examples/common/rc_pair.rs")); }
//! # use {setup::*, urxe::verbs::*};
//! # let context = open()?;
//! # let pd = context.create_pd()?;
//! let cq = context.create_cq(16, None, 0)?;
//! let (qp, _target) = connected_pair(&pd, &cq)?;
//! let (local, remote) = (Buffer::new(24)?, Buffer::new(8)?);
//! let ours = pd.register(&local, Access::LOCAL_WRITE)?;
//! let theirs = pd.register(&remote, Access::LOCAL_WRITE | REMOTE_ACCESS)?;
//!
//! local.write(0, &40_u64.to_ne_bytes())?;
//! let word = theirs.remote(0);
//! qp.post_send(SendWr::new(1, Operation::Write(word, None), &[ours.sge(0, 8)]))?;
//! qp.post_send(SendWr::new(2, Operation::Atomic(word, Atomic::FetchAdd(2)), &[ours.sge(8, 8)]))?;
//! qp.post_send(SendWr::new(3, Operation::Read(word), &[ours.sge(16, 8)]))?;
//!
//! let mut done = Vec::new();
//! while done.len() < 3 {
//!     cq.poll_with(3, |completion| done.push((completion.wr_id, completion.status)))?;
//! }
//! assert_eq!(done, [1, 2, 3].map(|wr_id| (wr_id, Status::Success)));
//! let (mut before, mut after) = ([0; 8], [0; 8]);
//! local.read(8, &mut before)?;
//! local.read(16, &mut after)?;
//! assert_eq!((u64::from_ne_bytes(before), u64::from_ne_bytes(after)), (40, 42));
//! # Ok::<(), urxe::Error>(())
//! ```
//!
//! # Sleeping until a completion comes
//!
//! Only a completion that comes after the arming raises an event. So arm first, then poll, and sleep only if the
//! poll finds nothing.
//!
//! ```
//! # mod setup { include!(concat!(env!("CARGO_MANIFEST_DIR"), "/examples/common/rc_pair.rs")); }
//! # use {setup::*, urxe::verbs::*};
//! # let context = open()?;
//! # let pd = context.create_pd()?;
//! const TAG: u64 = 7;
//! let channel = context.create_channel()?;
//! let cq = context.create_cq(16, Some(&channel), TAG)?;
//! let (sender, receiver) = connected_pair(&pd, &cq)?;
//! receiver.post_recv(RecvWr { wr_id: 1, sges: &[] })?;
//! sender.post_send(SendWr::new(2, Operation::Send(Extra::None), &[]))?;
//!
//! let mut left = 2;
//! while left > 0 {
//!     cq.arm(false)?;
//!     match cq.poll_with(left, |completion| assert_eq!(completion.status, Status::Success))? {
//!         0 => assert_eq!(channel.next_event()?, TAG),
//!         polled => left -= polled,
//!     }
//! }
//! # Ok::<(), std::io::Error>(())
//! ```
//!
//! # A CQ that is too small
//!
//! Completions that do not fit wait in their work queue, and the CQ can be resized meanwhile.
//!
//! ```
//! # mod setup { include!(concat!(env!("CARGO_MANIFEST_DIR"), "/examples/common/rc_pair.rs")); }
//! # use {setup::*, urxe::verbs::*};
//! # let context = open()?;
//! # let pd = context.create_pd()?;
//! let cq = context.create_cq(1, None, 0)?;
//! let (qp, _target) = connected_pair(&pd, &cq)?;
//! let memory = Buffer::new(16)?;
//! let region = pd.register(&memory, Access::LOCAL_WRITE | REMOTE_ACCESS)?;
//! let write = |wr_id| {
//!     qp.post_send(SendWr::new(wr_id, Operation::Write(region.remote(8), None), &[region.sge(0, 8)]))
//! };
//!
//! // With nobody polling, the send queue fills up and refuses a post.
//! let posted = (0..).take_while(|&wr_id| write(wr_id).is_ok()).count() as u64;
//! assert!(posted >= 4);
//!
//! cq.resize(16)?;
//! let mut done = Vec::new();
//! while (done.len() as u64) < posted {
//!     cq.poll_with(16, |completion| done.push((completion.wr_id, completion.status)))?;
//! }
//! assert_eq!(done, Vec::from_iter((0..posted).map(|wr_id| (wr_id, Status::Success))));
//! # Ok::<(), urxe::Error>(())
//! ```
//!
//! `examples/datagram.rs` sends a datagram between two UD QPs.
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
