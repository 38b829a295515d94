//! Requests that are built up one by one, and posted all or none by `ibv_wr_complete`.

use std::ops::Range;

use urxe::verbs::{Operation, Payload, Qp, SendFlags, SendWr, Sge, Target};
use urxe_runtime::os::memory::MakeRoom;

use crate::boundary::{Error, Result, array, ensure};
use crate::sys::*;

/// At least the device's limit on inline data.
pub const MOST_INLINE: usize = 1024;

/// The vectors keep their capacity from one batch to the next.
#[derive(Default)]
pub struct Batch {
    pub requests: Vec<Request>,
    sges: Vec<Sge>,
    inline: Vec<u8>,
    /// The first mistake, which only `ibv_wr_complete` can report.
    pub error: Option<Error>,
}

pub struct Request {
    pub wr_id: u64,
    pub operation: Operation,
    pub flags: SendFlags,
    pub target: Target,
    pub data: Data,
}

pub enum Data {
    Sges(Range<usize>),
    Inline(Range<usize>),
}

impl Batch {
    pub fn last(&mut self) -> Result<&mut Request> {
        self.requests.last_mut().ok_or_else(|| Error::invalid("a setter came before any operation"))
    }

    pub fn set_sges(&mut self, sges: &[Sge]) -> Result<()> {
        self.last()?.data = Data::Sges(self.sges.len()..self.sges.len() + sges.len());
        self.sges.make_room(sges.len())?;
        self.sges.extend_from_slice(sges);
        Ok(())
    }

    /// # Safety
    /// Each piece must point at as many bytes as it says.
    pub unsafe fn set_inline(&mut self, pieces: &[ibv_data_buf]) -> Result<()> {
        let start = self.inline.len();
        for piece in pieces {
            ensure(
                piece.length <= MOST_INLINE - (self.inline.len() - start),
                "the data is too long to go inline",
            )?;
            self.inline.make_room(piece.length)?;
            // SAFETY: the caller's promise.
            self.inline.extend_from_slice(unsafe { array(piece.addr, piece.length) }?);
        }
        self.last()?.data = Data::Inline(start..self.inline.len());
        Ok(())
    }

    fn work_requests(&self) -> impl Iterator<Item = SendWr<'_>> {
        self.requests.iter().map(|&Request { wr_id, ref operation, flags, target, ref data }| {
            let payload = match data {
                Data::Sges(range) => Payload::Sges(&self.sges[range.clone()]),
                Data::Inline(range) => Payload::Inline(&self.inline[range.clone()]),
            };
            SendWr { wr_id, operation: operation.clone(), payload, flags, target }
        })
    }

    pub fn post(&mut self, qp: &Qp) -> Result<()> {
        self.error.take().map_or(Ok(()), Err)?;
        let mut queue = qp.lock_send_queue()?;
        // The first request needs no check: if its post is refused, nothing has been posted.
        self.work_requests().zip(0..).skip(1).try_for_each(|(wr, ahead)| queue.check(&wr, ahead))?;
        Ok(self.work_requests().try_for_each(|wr| queue.post(wr))?)
    }

    pub fn clear(&mut self) {
        self.requests.clear();
        self.sges.clear();
        self.inline.clear();
        self.error = None;
    }
}
