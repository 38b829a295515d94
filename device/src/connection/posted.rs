//! The queue pair, and the vectors that it has been lent.
//!
//! One local key covers all of memory, so a post needs no registration. That is sound because the
//! key has no remote rights, and its PD, QP and CQ never leave this module: the device learns only
//! the addresses of vectors that are kept here, untouched, until their own completion is polled.

#![allow(unsafe_code)]

use std::collections::VecDeque;

use super::{Completion, Options, Refused, Region};
use crate::verbs::{
    CompletionChannel, Context, Cq, MemoryRegion, Operation, Pd, Qp, QpCapacity, QpChange, QpInit, QpType,
    Qpn, RecvWr, SendWr,
};
use crate::{Access, Buffer, Error, Result};

type Loans = VecDeque<(u64, Vec<u8>)>;

pub(super) struct Posted {
    qp: Qp,
    /// Before the vectors, so that the device has lost its access by the time that they are dropped.
    all_memory: MemoryRegion,
    sends: Loans,
    receives: Loans,
    next_id: u64,
    cq: Cq,
    pd: Pd,
}

impl Posted {
    pub fn new(context: &Context, channel: &CompletionChannel, options: Options) -> Result<Self> {
        let capacity = QpCapacity {
            max_send_wr: options.send_depth,
            max_recv_wr: options.recv_depth,
            max_send_sge: 1,
            max_recv_sge: 1,
            max_inline_data: 0,
        };
        let (pd, cq) = (context.create_pd()?, context.create_cq(options.cq_entries, Some(channel), 0)?);
        let qp = pd.create_qp(&QpInit::new(QpType::Rc, &cq, capacity))?;
        // SAFETY: `post` is the only user of the key, and names only vectors that it keeps.
        let all_memory = unsafe { pd.register_all_memory() }?;
        Ok(Self { qp, all_memory, sends: Loans::new(), receives: Loans::new(), next_id: 0, cq, pd })
    }

    /// Posts `operation`, or else a receive.
    pub fn post(&mut self, operation: Option<Operation>, mut buffer: Vec<u8>) -> Result<u64, Refused> {
        let (len, most) = (buffer.len(), self.context().limits().message);
        let Some(length) = u32::try_from(len).ok().filter(|&length| length <= most) else {
            let error =
                Error::new(libc::EINVAL, format!("the buffer has {len} bytes, and the most is {most}"));
            return Err(Refused { error, buffer });
        };
        let sges = &[self.all_memory.sge(buffer.as_mut_ptr().expose_provenance() as u64, length)];
        let (id, loans) =
            (self.next_id, if operation.is_some() { &mut self.sends } else { &mut self.receives });
        // First, so that not even a panic can free a vector that the device knows of.
        loans.push_back((id, buffer));
        self.next_id += 1;
        let posted = match operation {
            Some(operation) => self.qp.post_send(SendWr::new(id, operation, sges)),
            None => self.qp.post_recv(RecvWr { wr_id: id, sges }),
        };
        posted.map(|()| id).map_err(|error| {
            self.next_id = id;
            Refused { error, buffer: loans.pop_back().unwrap_or_default().1 }
        })
    }

    pub fn poll(&mut self) -> Result<Option<Completion>> {
        let mut polled = None;
        self.cq.poll_with(1, |completion| polled = Some(completion))?;
        let Some(completion) = polled else { return Ok(None) };
        let wr_id = completion.wr_id;
        let (_, buffer) = [&mut self.sends, &mut self.receives]
            .into_iter()
            .find_map(|loans| loans.pop_front_if(|(id, _)| *id == wr_id))
            .ok_or_else(|| Error::new(libc::EIO, format!("request {wr_id} completed out of turn")))?;
        Ok(Some(Completion::new(&completion, buffer)))
    }

    pub fn len(&self) -> usize {
        self.sends.len() + self.receives.len()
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
        self.cq.resize(entries)
    }

    pub fn context(&self) -> &Context {
        self.pd.context()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::Status;
    use crate::verbs::{Atomic, Bind, Extra, Flush, RemoteAddress, WindowType};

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
            let operation = operation(b.posted.all_memory.remote(memory.addr()));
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
        let window = a.posted.pd.create_window(WindowType::Two).unwrap();
        let (rkey, region) = (window.rkey().next(), a.posted.all_memory.lkey());
        let bind = Bind { rkey, region, addr: memory.addr(), length: 8, access: Access::REMOTE_READ };
        a.post(Operation::Bind(bind), []).unwrap();
        assert_eq!(a.wait(TIMEOUT).unwrap().status, Status::BindError);
    }
}
