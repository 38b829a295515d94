//! The queue pair, and the buffers that are posted to it.
//!
//! One local key covers all of memory, so a post needs no registration. That is sound because the
//! key has no remote rights, and its PD, QP and CQ never leave this module: the device learns only
//! the addresses of vectors that are kept here, untouched, until their own completion is polled.

#![allow(unsafe_code)]

use std::collections::VecDeque;

use super::{Handle, Options, Refused, Region};
use crate::verbs::{
    Completion, CompletionChannel, Context, Cq, MemoryRegion, Operation, Pd, Qp, QpCapacity, QpChange,
    QpInit, QpState, QpType, Qpn, RecvWr, SendWr,
};
use crate::{Access, Buffer, Error, RemoteAddress, Result};

/// The `wr_id` of a keepalive.
const KEEPALIVE: u64 = u64::MAX;

pub(super) struct PostedBuffer {
    id: u64,
    pub poster: Handle,
    pub buffer: Vec<u8>,
}

pub(super) struct Posted {
    qp: Qp,
    /// Declared before the buffers, so that the device has lost access by the time they are dropped.
    all_memory: MemoryRegion,
    sends: VecDeque<PostedBuffer>,
    receives: VecDeque<PostedBuffer>,
    next_id: u64,
    /// 1 if the send queue and the CQ each have an extra entry for keepalives.
    keepalive_room: u32,
    is_keepalive_posted: bool,
    cq: Cq,
    pd: Pd,
}

impl Posted {
    /// Creates the QP and its CQ, and leaves the QP in INIT.
    pub fn new(context: &Context, channel: &CompletionChannel, options: &Options) -> Result<Self> {
        let keepalive_room = u32::from(options.keepalive_period().is_some());
        let capacity = QpCapacity {
            max_send_wr: options.send_depth.saturating_add(keepalive_room),
            max_recv_wr: options.recv_depth,
            max_send_sge: 1,
            max_recv_sge: 1,
            max_inline_data: 0,
        };
        let cq = context.create_cq(options.cq_entries.saturating_add(keepalive_room), Some(channel), 0)?;
        let pd = context.create_pd()?;
        let qp = pd.create_qp(&QpInit::new(QpType::Rc, &cq, capacity))?;
        // The QP allows every remote operation. Each region's own rights restrict them.
        let access = Access::REMOTE_READ | Access::REMOTE_WRITE | Access::REMOTE_ATOMIC;
        let access = access | Access::FLUSH_GLOBAL | Access::FLUSH_PERSISTENT;
        qp.modify(&QpChange::to(QpState::Init).pkey_index(0).port(1).access(access))?;
        // SAFETY: `post` is the only user of the key, and names only vectors that it keeps.
        let all_memory = unsafe { pd.register_all_memory() }?;
        Ok(Self {
            qp,
            all_memory,
            sends: VecDeque::new(),
            receives: VecDeque::new(),
            next_id: 0,
            keepalive_room,
            is_keepalive_posted: false,
            cq,
            pd,
        })
    }

    /// Posts `operation`, or a receive if it is `None`.
    pub fn post(
        &mut self,
        poster: Handle,
        operation: Option<Operation>,
        mut buffer: Vec<u8>,
    ) -> Result<u64, Refused> {
        let (len, most) = (buffer.len(), self.pd.context().limits().message);
        let Some(length) = u32::try_from(len).ok().filter(|&length| length <= most) else {
            let error =
                Error::new(libc::EINVAL, format!("the buffer has {len} bytes, and the most is {most}"));
            return Err(Refused { error, buffer });
        };
        let sges = &[self.all_memory.sge(buffer.as_mut_ptr().expose_provenance() as u64, length)];
        let (id, loans) =
            (self.next_id, if operation.is_some() { &mut self.sends } else { &mut self.receives });
        // Store the buffer before posting, so that not even a panic can free memory that the device uses.
        loans.push_back(PostedBuffer { id, poster, buffer });
        self.next_id += 1;
        let posted = match operation {
            Some(operation) => {
                let spare = if self.is_keepalive_posted { 0 } else { self.keepalive_room };
                post_leaving(&self.qp, SendWr::new(id, operation, sges), spare)
            }
            None => self.qp.post_recv(RecvWr { wr_id: id, sges }),
        };
        posted.map(|()| id).map_err(|error| {
            self.next_id = id;
            Refused { error, buffer: loans.pop_back().map(|loan| loan.buffer).unwrap_or_default() }
        })
    }

    /// Posts a zero-length write, which needs no key. Does nothing while the previous one is outstanding.
    pub fn post_keepalive(&mut self) {
        let write = SendWr::new(KEEPALIVE, Operation::Write(RemoteAddress::default(), None), &[]);
        self.is_keepalive_posted = self.is_keepalive_posted || self.qp.post_send(write).is_ok();
    }

    /// Takes the next completion and its buffer. A keepalive has no buffer.
    pub fn poll(&mut self) -> Result<Option<(Completion, Option<PostedBuffer>)>> {
        let mut polled = None;
        self.cq.poll_locked(1, |completion| polled = Some(completion))?;
        let Some(completion @ Completion { wr_id, .. }) = polled else { return Ok(None) };
        if wr_id == KEEPALIVE {
            self.is_keepalive_posted = false;
            return Ok(Some((completion, None)));
        }
        let loan = [&mut self.sends, &mut self.receives]
            .into_iter()
            .find_map(|loans| loans.pop_front_if(|loan| loan.id == wr_id))
            .ok_or_else(|| Error::new(libc::EIO, format!("request {wr_id} completed out of turn")))?;
        Ok(Some((completion, Some(loan))))
    }

    /// Returns the handle that posted request `id`, unless its completion has been polled.
    pub fn poster_of(&self, id: u64) -> Option<Handle> {
        [&self.sends, &self.receives]
            .into_iter()
            .find_map(|loans| Some(loans[loans.binary_search_by_key(&id, |loan| loan.id).ok()?].poster))
    }

    pub fn expose(&self, buffer: &Buffer, access: Access) -> Result<Region> {
        self.pd.register(buffer, access).map(Region)
    }

    pub fn modify(&self, change: QpChange) -> Result<()> {
        self.qp.modify(&change)
    }

    pub fn qpn(&self) -> Qpn {
        self.qp.qpn()
    }

    pub fn arm(&self) -> Result<()> {
        self.cq.arm(false)
    }

    pub fn resize_cq(&self, entries: u32) -> Result<()> {
        self.cq.resize(entries.saturating_add(self.keepalive_room))
    }
}

/// Posts `wr` if that leaves `spare` slots free.
fn post_leaving(qp: &Qp, wr: SendWr<'_>, spare: u32) -> Result<()> {
    let mut queue = qp.lock_send_queue()?;
    if spare > 0 {
        queue.check(&wr, spare)?;
    }
    queue.post(wr)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::Status;
    use crate::verbs::{Atomic, Bind, Extra, Flush, WindowType};

    const TIMEOUT: Duration = Duration::from_secs(30);

    #[test]
    fn a_peer_that_knew_the_key_of_all_memory_could_not_use_it() {
        fn flush(global: bool, persistent: bool) -> Flush {
            Flush { length: 8, global, persistent, whole_region: false }
        }
        let operations: [fn(RemoteAddress) -> Operation; 8] = [
            Operation::Read,
            |at| Operation::Write(at, None),
            |at| Operation::Atomic(at, Atomic::FetchAdd(1)),
            |at| Operation::AtomicWrite(at, [1; 8]),
            |at| Operation::Flush(at, flush(true, false)),
            |at| Operation::Flush(at, flush(false, true)),
            |at| Operation::Flush(at, flush(false, false)),
            |at| Operation::Send(Extra::Invalidate(at.rkey)),
        ];
        for operation in operations {
            let ((mut a, mut b), memory) = (crate::pair().unwrap(), Buffer::new(8).unwrap());
            let operation = operation(b.shared.lock().unwrap().posted.all_memory.remote(memory.addr()));
            b.recv(vec![0; 8]).unwrap();
            a.post(operation.clone(), [1; 8]).unwrap();
            let (done, mut seen) = (a.wait(TIMEOUT).unwrap(), [9; 8]);
            memory.read(0, &mut seen).unwrap();
            let refused = matches!(done.status, Status::RemoteAccessError | Status::RemoteInvalidRequest);
            assert!(refused && done.buffer == [1; 8] && seen == [0; 8], "{operation:?}: {done:?}");
        }
    }

    #[test]
    fn no_window_opens_the_key_of_all_memory() {
        let ((mut a, _b), memory) = (crate::pair().unwrap(), Buffer::new(8).unwrap());
        let window = a.shared.lock().unwrap().posted.pd.create_window(WindowType::Two).unwrap();
        let (rkey, region) = (window.rkey().next(), a.shared.lock().unwrap().posted.all_memory.lkey());
        let bind = Bind { rkey, region, addr: memory.addr(), length: 8, access: Access::REMOTE_READ };
        a.post(Operation::Bind(bind), []).unwrap();
        assert_eq!(a.wait(TIMEOUT).unwrap().status, Status::BindError);
    }
}
