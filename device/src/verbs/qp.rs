//! Queue pairs.

use std::net::IpAddr;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use std::sync::{Arc, OnceLock};

use rxe_core::history::{self, CqId, Event, Moment, What};
use rxe_core::{PdId, QpParts};
use urxe_runtime::observe::recorder;

use super::send_queue::SendQueue;
use super::{Context, Cq, Pd, QpAttr, QpCapacity, QpChange, QpState, QpType, Qpn, RecvWr, SendWr, Srq, Xrcd};
use crate::{Error, Result};
use urxe_runtime::adapter::QpId;
use urxe_runtime::driver::LockedSendQueue;
use urxe_runtime::os::SourceId;
use urxe_runtime::os::net_error;

/// The attributes of a new QP.
#[derive(Clone)]
#[non_exhaustive]
pub struct QpInit {
    /// The transport type.
    pub kind: QpType,
    /// The CQ for send completions.
    pub send_cq: Cq,
    /// The CQ for receive completions.
    pub recv_cq: Cq,
    /// The SRQ to take receives from, instead of the QP's own receive queue.
    pub srq: Option<Srq>,
    /// The queue sizes. They are not rounded up.
    pub capacity: QpCapacity,
    /// If true, every send is signaled, whatever its flags.
    pub signal_all: bool,
    /// Whether a UD QP is spared what it sends itself to a group that it is attached to. Other members still get that.
    pub block_own_multicast: bool,
    /// Identifies the QP in its events.
    pub tag: u64,
}

impl QpInit {
    /// A QP whose sends and receives both complete on `cq`.
    pub fn new(kind: QpType, cq: &Cq, capacity: QpCapacity) -> Self {
        Self {
            kind,
            send_cq: cq.clone(),
            recv_cq: cq.clone(),
            srq: None,
            capacity,
            signal_all: false,
            block_own_multicast: false,
            tag: 0,
        }
    }
}

/// A queue pair. Dropping it discards the work in its queues; to lose none, take it to the error
/// state and poll to the end first.
pub struct Qp {
    pub(super) id: QpId,
    context: Context,
    source: SourceId,
    parents: Option<(Pd, QpInit)>,
    /// The send slots that open [`SendQueue`] chains have reserved. Changed only under the lane's lock.
    pub(super) reserved_slots: AtomicU32,
}

impl Pd {
    /// Makes a QP, in the reset state.
    pub fn create_qp(&self, init: &QpInit) -> Result<Qp> {
        let (context, source) = (self.context(), SourceId::unique());
        let parts = QpParts {
            kind: init.kind,
            pd: self.id(),
            send_cq: Some(init.send_cq.core_for(context)?),
            recv_cq: Some(init.recv_cq.core_for(context)?),
            srq: init.srq.as_ref().map(|srq| srq.core_for(context)).transpose()?,
            xrcd: None,
            capacity: init.capacity,
            signal_all: init.signal_all,
            block_own_multicast: init.block_own_multicast,
            events: context.event_handler(source, init.tag),
        };
        Qp::new(context, parts, source, Some((self.clone(), init.clone())))
    }
}

impl Xrcd {
    /// Makes the receiving end of an XRC connection, in the reset state. `tag` comes back in its events.
    pub fn create_qp(&self, tag: u64) -> Result<Qp> {
        let source = SourceId::unique();
        let parts = QpParts {
            kind: QpType::XrcRecv,
            pd: PdId::default(),
            send_cq: None,
            recv_cq: None,
            srq: None,
            xrcd: Some(self.core.clone()),
            capacity: QpCapacity::default(),
            signal_all: false,
            block_own_multicast: false,
            events: self.context.event_handler(source, tag),
        };
        Qp::new(&self.context, parts, source, None)
    }
}

impl Qp {
    fn new(
        context: &Context,
        mut parts: QpParts,
        source: SourceId,
        parents: Option<(Pd, QpInit)>,
    ) -> Result<Self> {
        let engine = context.present()?;
        let later_qpn = history::is_on().then(|| Arc::new(OnceLock::new()));
        if let Some(qpn) = later_qpn.clone() {
            let raise = parts.events;
            parts.events = Box::new(move |kind| {
                recorder::note_event(kind, qpn.get().copied().unwrap_or_default(), CqId::default());
                raise(kind);
            });
        }
        let id = engine.adapter.create_qp(parts, || engine.claim_qp_range())?;
        if let Some(qpn) = later_qpn {
            qpn.get_or_init(|| id.qpn());
        }
        engine.tap.lock().injector.qp_created(id.qpn());
        let qp = Self { id, context: context.clone(), source, parents, reserved_slots: AtomicU32::new(0) };
        qp.record(What::Created);
        Ok(qp)
    }

    /// Records the event that `what` builds from the QP's send and receive CQs.
    fn record(&self, what: fn([CqId; 2]) -> What) {
        let cqs = || self.parents.as_ref().map(|(_, init)| [init.send_cq.id(), init.recv_cq.id()]);
        history::note(Moment::Now, || Event::of_qp(self.qpn(), what(cqs().unwrap_or_default())));
    }

    /// Returns the QP number.
    pub fn qpn(&self) -> Qpn {
        self.id.qpn()
    }

    pub(crate) fn has_srq(&self) -> bool {
        self.parents.as_ref().is_none_or(|(_, init)| init.srq.is_some())
    }

    /// Returns the context that the QP was made in.
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// Changes the QP's state or attributes. On an error nothing has changed.
    pub fn modify(&self, change: &QpChange) -> Result<()> {
        let is_teardown = matches!(change.state, Some(QpState::Error | QpState::Reset));
        let engine = if is_teardown { self.context.engine() } else { self.context.present() }?;
        if let Some(address) = &change.address {
            super::advice::check(&engine.port, address);
        }
        let modified = engine.with_port(|port| engine.adapter.modify_qp(self.id, change, port, engine.now()));
        engine.wake_if_due();
        modified.inspect(|()| engine.tap.lock().injector.qp_changed(self.qpn(), change))
    }

    /// Returns the QP's state and attributes.
    pub fn query(&self) -> Result<QpAttr> {
        self.context
            .engine()?
            .adapter
            .query_qp(self.id)
            .ok_or_else(|| Error::new(libc::EINVAL, "the QP has been destroyed"))
    }

    /// Posts one send. Fails with `ENOMEM` if the queue is full.
    #[inline]
    pub fn post_send(&self, wr: SendWr<'_>) -> Result<()> {
        let mut queue = self.lock_send_queue()?;
        if let reserved @ 1.. = self.reserved_slots.load(Relaxed) {
            queue.check(&wr, reserved)?;
        }
        queue.post(wr)
    }

    /// Begins a chain of sends, which enter the queue together when the result is dropped.
    pub fn send_queue(&self) -> Result<SendQueue<'_>> {
        self.context.engine().map(|_| SendQueue::new(self))
    }

    /// Locks the send queue, so that the C library can post a chain without copying it. Until the result is
    /// dropped, call no other verb and drop no other object.
    #[doc(hidden)]
    #[inline]
    pub fn lock_send_queue(&self) -> Result<LockedSendQueue<'_>> {
        let send_cq = self.parents.as_ref().map(|(_, init)| init.send_cq.core());
        Ok(self.context.engine()?.lock_send_queue(self.id, send_cq))
    }

    /// Posts one receive. Fails with `ENOMEM` if the queue is full.
    #[inline]
    pub fn post_recv(&self, wr: RecvWr<'_>) -> Result<()> {
        self.context.engine()?.post_recv(self.id, wr)
    }

    /// Attaches a UD QP to a multicast group. Attaching twice is the same as once.
    pub fn attach(&self, group: IpAddr) -> Result<()> {
        let (engine, group) = (self.context.engine()?, group.to_canonical());
        if engine.adapter.attach(self.id, group)?
            && let Err(error) = engine.port.join(group)
        {
            engine.adapter.detach(self.id, group)?;
            return Err(net_error(error));
        }
        super::advice::check_group(&engine.port.link(), group);
        Ok(())
    }

    /// Undoes [`Self::attach`].
    pub fn detach(&self, group: IpAddr) -> Result<()> {
        let (engine, group) = (self.context.engine()?, group.to_canonical());
        engine.adapter.detach(self.id, group).map(|()| engine.port.leave(group))
    }
}

impl Drop for Qp {
    fn drop(&mut self) {
        if let Ok(engine) = self.context.engine() {
            self.record(What::Destroyed);
            for group in engine.adapter.destroy_qp(self.id, engine.now()) {
                engine.port.leave(group);
            }
            engine.wake_if_due();
            engine.tap.lock().injector.qp_destroyed(self.qpn());
            self.context.withdraw_events(self.source);
        }
    }
}
