//! A connection's lifecycle, and the delivery of its completions to its handles.

use rxe_core::ensure;

use super::handles::{Handle, Handles};
use super::monitor::Watch;
use super::posted::{Posted, PostedBuffer};
use super::{Completion, ConnectError, Options, Refused};
use crate::cm::Id;
use crate::verbs::{Operation, QpChange, QpState};
use crate::{Error, Result, Status};

pub(super) enum Phase {
    New,
    /// The connection manager has yet to hear from the peer.
    Connecting,
    NotConnected(ConnectError),
    Established,
    Ended {
        is_peer_gone: bool,
    },
}

pub(super) struct State {
    pub posted: Posted,
    /// Declared after the QP, whose last ACKs must be sent before dropping the id disconnects the peer.
    pub id: Option<Id>,
    pub watch: Option<Watch>,
    pub handles: Handles,
    pub phase: Phase,
    pub options: Options,
    /// Set when something has changed that other threads or tasks may be waiting for.
    pub must_wake_waiters: bool,
    /// True while a thread sleeps on the completion channel. No other thread may take its events then.
    pub is_channel_taken: bool,
    /// How many other threads sleep on the condition variable.
    pub sleeping_threads: usize,
    #[cfg(feature = "tokio")]
    pub reactors: super::reactor::Reactors<crate::verbs::CompletionChannel>,
}

impl State {
    pub fn new(posted: Posted, options: Options) -> Self {
        Self {
            posted,
            id: None,
            watch: None,
            handles: Handles::default(),
            phase: Phase::New,
            options,
            must_wake_waiters: false,
            is_channel_taken: false,
            sleeping_threads: 0,
            #[cfg(feature = "tokio")]
            reactors: Default::default(),
        }
    }

    /// Posts `operation`, or a receive if it is `None`.
    pub fn post(
        &mut self,
        handle: Handle,
        operation: Option<Operation>,
        buffer: Vec<u8>,
    ) -> Result<u64, Refused> {
        if let Err(error) = self.check_post(operation.is_some()) {
            return Err(Refused { error, buffer });
        }
        self.posted.post(handle, operation, buffer).inspect(|_| self.handles.note_post(handle))
    }

    fn check_post(&self, is_send: bool) -> Result<()> {
        let is_early = is_send && matches!(self.phase, Phase::New);
        ensure!(!is_early, ENOTCONN, "this end has no peer yet; call connect first");
        // Completions that were moved from the CQ to a handle no longer cause backpressure, so bound them
        // here.
        let Options { send_depth, recv_depth, cq_entries, .. } = self.options;
        let untaken = self.handles.completed();
        if untaken >= send_depth as usize + recv_depth as usize + cq_entries as usize {
            return Err(Error::queue_full(format!(
                "{untaken} completions have not been taken; poll the handles that posted them, or the oldest one"
            )));
        }
        Ok(())
    }

    /// Takes the completion of request `id`, or the handle's next one if `id` is `None`. Other completions
    /// polled on the way are kept for their handles.
    pub fn poll(&mut self, handle: Handle, id: Option<u64>) -> Result<Option<Completion>> {
        if let Some(completion) = self.handles.take(handle, id) {
            return Ok(Some(completion));
        }
        while let Some((completion, loan)) = self.posted.poll()? {
            self.must_wake_waiters = true;
            if completion.status != Status::Success {
                self.end(completion.status == Status::RetryExceeded)?;
            }
            let Some(PostedBuffer { poster, buffer, .. }) = loan else { continue };
            let is_peer_gone = matches!(self.phase, Phase::Ended { is_peer_gone: true });
            let owner = self.handles.owner(poster);
            self.handles.deliver(owner, Completion::new(&completion, buffer, is_peer_gone));
            if owner == handle && id.is_none_or(|id| id == completion.wr_id) {
                return Ok(self.handles.take(handle, id));
            }
        }
        Ok(None)
    }

    /// Like [`Self::poll`], but fails if the completion can never arrive.
    pub fn expect(&mut self, handle: Handle, id: Option<u64>) -> Result<Option<Completion>> {
        let has_any = self.handles.outstanding(handle) > 0;
        ensure!(has_any, EINVAL, "nothing is outstanding, so nothing can complete; post first");
        let completion = self.poll(handle, id)?;
        if let (None, Some(id)) = (&completion, id) {
            let is_own = self.posted.poster_of(id).is_some_and(|poster| self.handles.owner(poster) == handle);
            ensure!(
                is_own,
                EINVAL,
                "request {id} was not posted through this handle, or has completed already"
            );
        }
        Ok(completion)
    }

    /// Moves the QP to RTS. `rtr` and `rts` hold the peer's parameters, and the options supply the rest.
    pub fn ready_qp(&self, rtr: QpChange, rts: QpChange) -> Result<()> {
        self.options.complete(rtr, rts).into_iter().try_for_each(|change| self.posted.modify(change))
    }

    pub fn establish(&mut self) {
        (self.phase, self.must_wake_waiters) = (Phase::Established, true);
        self.schedule_keepalive();
    }

    pub fn keep_alive(&mut self) {
        self.posted.post_keepalive();
        self.schedule_keepalive();
    }

    fn schedule_keepalive(&mut self) {
        if let Some(watch) = &mut self.watch {
            watch.set_timer(self.options.keepalive_period());
        }
    }

    /// Flushes all work and disconnects, or answers the peer's disconnect. Later calls do nothing.
    pub fn end(&mut self, is_peer_gone: bool) -> Result<()> {
        if !matches!(self.phase, Phase::Ended { .. }) {
            self.posted.modify(QpChange::to(QpState::Error))?;
            (self.phase, self.must_wake_waiters) = (Phase::Ended { is_peer_gone }, true);
            self.id.iter().try_for_each(|id| id.disconnect(None))?;
        }
        Ok(())
    }
}
