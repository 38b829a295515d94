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

/// What a new QP is to be like.
#[derive(Clone)]
#[non_exhaustive]
pub struct QpInit {
    /// Its transport.
    pub kind: QpType,
    /// Where its sends complete.
    pub send_cq: Cq,
    /// Where its receives complete.
    pub recv_cq: Cq,
    /// Where its receives come from, instead of a queue of its own.
    pub srq: Option<Srq>,
    /// The sizes of its queues, which it gets exactly.
    pub capacity: QpCapacity,
    /// Whether every send is signaled, whatever its flags.
    pub signal_all: bool,
    /// Whether a UD QP is spared what it sends itself to a group that it is attached to. Other members still get that.
    pub block_own_multicast: bool,
    /// Comes back in its events.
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
    /// The send slots that unfinished chains count on. It changes only under the lane's lock.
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
        let id = engine.hca.create_qp(parts, || engine.claim_qp_range())?;
        if let Some(qpn) = later_qpn {
            qpn.get_or_init(|| id.qpn());
        }
        engine.tap.lock().injector.qp_created(id.qpn());
        let qp = Self { id, context: context.clone(), source, parents, reserved_slots: AtomicU32::new(0) };
        qp.record(What::Created);
        Ok(qp)
    }

    /// `what` is given the QP's two CQs.
    fn record(&self, what: fn([CqId; 2]) -> What) {
        let cqs = || self.parents.as_ref().map(|(_, init)| [init.send_cq.id(), init.recv_cq.id()]);
        history::note(Moment::Now, || Event::of_qp(self.qpn(), what(cqs().unwrap_or_default())));
    }

    /// Its number.
    pub fn qpn(&self) -> Qpn {
        self.id.qpn()
    }

    pub(crate) fn has_srq(&self) -> bool {
        self.parents.as_ref().is_none_or(|(_, init)| init.srq.is_some())
    }

    /// The context that it was made in.
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// Changes its state or attributes. On an error nothing has changed.
    pub fn modify(&self, change: &QpChange) -> Result<()> {
        let is_teardown = matches!(change.state, Some(QpState::Error | QpState::Reset));
        let engine = if is_teardown { self.context.engine() } else { self.context.present() }?;
        change.address.iter().for_each(|address| super::advice::check(&engine.port, address));
        let modified = engine.with_port(|port| engine.hca.modify_qp(self.id, change, port, engine.now()));
        engine.wake_if_due();
        modified.inspect(|()| engine.tap.lock().injector.qp_changed(self.qpn(), change))
    }

    /// Its state and attributes.
    pub fn query(&self) -> Result<QpAttr> {
        self.context
            .engine()?
            .hca
            .query_qp(self.id)
            .ok_or_else(|| Error::new(libc::EINVAL, "the QP has been destroyed"))
    }

    /// Posts one send. A full queue gives `ENOMEM`.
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

    /// For the C library, whose chains need no copy. Until the result is dropped, call no other verb and
    /// drop no other object.
    #[doc(hidden)]
    #[inline]
    pub fn lock_send_queue(&self) -> Result<LockedSendQueue<'_>> {
        let send_cq = self.parents.as_ref().map(|(_, init)| init.send_cq.core());
        Ok(self.context.engine()?.lock_send_queue(self.id, send_cq))
    }

    /// Posts one receive. A full queue gives `ENOMEM`.
    #[inline]
    pub fn post_recv(&self, wr: RecvWr<'_>) -> Result<()> {
        self.context.engine()?.post_recv(self.id, wr)
    }

    /// Has a UD QP receive what is sent to a multicast group. Attaching twice is the same as once.
    pub fn attach(&self, group: IpAddr) -> Result<()> {
        let (engine, group) = (self.context.engine()?, group.to_canonical());
        if engine.hca.attach(self.id, group)?
            && let Err(error) = engine.port.join(group)
        {
            engine.hca.detach(self.id, group)?;
            return Err(net_error(error));
        }
        super::advice::check_group(&engine.port.link(), group);
        Ok(())
    }

    /// Undoes [`Self::attach`].
    pub fn detach(&self, group: IpAddr) -> Result<()> {
        let (engine, group) = (self.context.engine()?, group.to_canonical());
        engine.hca.detach(self.id, group).map(|()| engine.port.leave(group))
    }
}

impl Drop for Qp {
    fn drop(&mut self) {
        if let Ok(engine) = self.context.engine() {
            self.record(What::Destroyed);
            engine
                .hca
                .destroy_qp(self.id, engine.now())
                .into_iter()
                .for_each(|group| engine.port.leave(group));
            engine.wake_if_due();
            engine.tap.lock().injector.qp_destroyed(self.qpn());
            self.context.withdraw_events(self.source);
        }
    }
}
