//! Tracks the buffers that a work queue's requests have lent to the device, and reports their misuse.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use crate::memory::{Accessor, Keys, Ledger, Loan, PdId, Purpose};
use crate::strict::Misuse;
use crate::{Operation, Payload, Qpn, RecvWr, SendFlags, Status};

/// What the program gets back when it polls a completion.
#[derive(Default)]
pub(crate) struct Returned {
    /// The buffers of a SEND or WRITE.
    sent: Option<Arc<Loan>>,
    /// The buffers that were filled, for this request or for unsignaled ones before it.
    filled: Vec<Arc<Loan>>,
}

impl Returned {
    pub fn receive(loan: Loan, status: Status) -> Self {
        end(&loan, status);
        Self { sent: None, filled: vec![loan.into()] }
    }

    pub fn polled(&self, qpn: Qpn, wr_id: u64) {
        if let Some(sent) = &self.sent {
            verify_sent(sent, qpn, wr_id);
        }
        self.loans().for_each(|loan| loan.give_back());
    }

    fn loans(&self) -> impl Iterator<Item = &Arc<Loan>> {
        self.sent.iter().chain(&self.filled)
    }
}

/// Loans that may have to end before their completions are polled.
#[derive(Default)]
pub(crate) struct Unpolled(VecDeque<Weak<Loan>>);

impl Unpolled {
    fn add(&mut self, loan: &Arc<Loan>) {
        while self.0.pop_front_if(|oldest| oldest.strong_count() == 0).is_some() {}
        self.0.push_back(Arc::downgrade(loan));
    }

    #[cold]
    pub fn add_all(&mut self, returned: &Returned) {
        returned.loans().for_each(|loan| self.add(loan));
    }

    pub fn disclose(&mut self) {
        self.0.drain(..).filter_map(|loan| loan.upgrade()).for_each(|loan| loan.disclose());
    }
}

fn end(loan: &Loan, status: Status) {
    if status == Status::Success { loan.finish() } else { loan.abandon() }
}

fn verify_sent(loan: &Loan, qpn: Qpn, wr_id: u64) {
    if loan.is_changed() {
        Misuse::BufferChanged.report(format_args!(
            "QP {qpn} wr_id {wr_id}: the send buffer was changed before its completion"
        ));
    }
}

/// A message is about to fill the receive `wr_id`.
#[cold]
pub(crate) fn begin_filling(loan: &Loan, qpn: Qpn, wr_id: u64) {
    if loan.is_changed() {
        Misuse::ReceiveChanged.report(format_args!(
            "QP {qpn} wr_id {wr_id}: the receive buffer was written to while it was posted"
        ));
    }
    loan.begin_filling();
}

pub(crate) struct SendLoans {
    keys: Arc<Keys>,
    ledger: Arc<Ledger>,
    /// One for each request in the send queue.
    queued: VecDeque<(Purpose, Arc<Loan>)>,
    /// The loans of finished unsignaled READs and atomics that no completion covers yet.
    uncovered: Vec<Arc<Loan>>,
    /// The loans of the READs and atomics since the last fence.
    unfenced: Unpolled,
}

impl SendLoans {
    /// Returns `None` if the device keeps no ledger.
    pub fn new(keys: &Arc<Keys>) -> Option<Box<Self>> {
        Some(Box::new(Self {
            ledger: keys.ledger()?.clone(),
            keys: keys.clone(),
            queued: VecDeque::new(),
            uncovered: Vec::new(),
            unfenced: Unpolled::default(),
        }))
    }

    /// Records a posted request. `payload` must be the send queue's own copy.
    #[cold]
    pub fn posted(
        &mut self,
        wr_id: u64,
        operation: &Operation,
        flags: SendFlags,
        payload: Payload<'_>,
        by: Accessor,
    ) {
        // Any effect of a fenced request proves that the READs before it have landed, so the program may look
        // at them.
        if flags.contains(SendFlags::FENCE) {
            self.unfenced.disclose();
        }
        let (purpose, sges) = match (operation, payload) {
            (Operation::Send(_) | Operation::Write(..), Payload::Sges(sges)) => (Purpose::Send, sges),
            (Operation::Read(_) | Operation::Atomic(..), Payload::Sges(sges)) => (Purpose::Response, sges),
            _ => (Purpose::Send, &[][..]),
        };
        if let Payload::Inline(bytes) = payload {
            self.ledger.note_copy(bytes);
        }
        let (loan, raced) = self.keys.lend(&self.ledger, by, sges, purpose, wr_id);
        if let Some(read) = raced {
            Misuse::MissingFence.report(format_args!(
                "QP {} wr_id {wr_id}: it sends a buffer that the READ or atomic with wr_id {read} is to fill; poll that first, or set IBV_SEND_FENCE",
                by.qpn
            ));
        }
        let loan = Arc::new(loan);
        if purpose == Purpose::Response {
            self.unfenced.add(&loan);
        }
        self.queued.push_back((purpose, loan));
    }

    /// The oldest request has ended with a completion. Its buffers are not the program's until that is polled.
    #[cold]
    pub fn reported(&mut self, status: Status) -> Returned {
        let mut returned = Returned { sent: None, filled: std::mem::take(&mut self.uncovered) };
        if let Some((purpose, loan)) = self.queued.pop_front() {
            end(&loan, status);
            if purpose == Purpose::Send { returned.sent = Some(loan) } else { returned.filled.push(loan) }
        }
        returned
    }

    /// The oldest request has ended with no completion.
    #[cold]
    pub fn unreported(&mut self, qpn: Qpn, wr_id: u64) {
        match self.queued.pop_front() {
            Some((Purpose::Send, loan)) => verify_sent(&loan, qpn, wr_id),
            // Keep the loan only in strict mode, where the number of unsignaled requests is bounded.
            Some((_, loan)) if self.ledger.is_strict() => {
                loan.finish();
                self.uncovered.push(loan);
            }
            _ => {}
        }
    }

    pub fn clear(&mut self) {
        self.queued.clear();
        self.uncovered.clear();
    }
}

/// Tracks receives that are posted with a buffer which is already posted.
#[derive(Clone, Copy)]
enum Twins {
    None,
    /// One such receive, with the same `wr_id` as all others. This is a mistake unless more follow at once.
    One(u64),
    /// Many with one `wr_id`: the program discards its messages, as `ibv_rc_pingpong` and perftest do.
    Deliberate,
    Reported,
}

pub(crate) struct RecvLoans {
    keys: Arc<Keys>,
    ledger: Arc<Ledger>,
    pd: PdId,
    /// None for an SRQ.
    qpn: Option<Qpn>,
    /// One for each receive that no message has taken.
    queued: VecDeque<Loan>,
    first_wr_id: Option<u64>,
    /// True if the queue has had more than one `wr_id`, by which the program could tell its receives apart.
    tells_apart: bool,
    twins: Twins,
}

impl RecvLoans {
    /// Returns `None` if the device keeps no ledger.
    pub fn new(keys: &Arc<Keys>, pd: PdId, qpn: Option<Qpn>) -> Option<Box<Self>> {
        Some(Box::new(Self {
            ledger: keys.ledger()?.clone(),
            keys: keys.clone(),
            pd,
            qpn,
            queued: VecDeque::new(),
            first_wr_id: None,
            tells_apart: false,
            twins: Twins::None,
        }))
    }

    #[cold]
    pub fn posted(&mut self, RecvWr { wr_id, sges }: RecvWr<'_>) {
        self.tells_apart |= *self.first_wr_id.get_or_insert(wr_id) != wr_id;
        let by = Accessor { pd: self.pd, qpn: self.qpn.unwrap_or_default() };
        let (loan, twin) = self.keys.lend(&self.ledger, by, sges, Purpose::Receive, wr_id);
        self.queued.push_back(loan);
        match (twin, self.twins) {
            (None, _) | (_, Twins::Reported) => {}
            (Some(twin), _) if self.tells_apart => self.report_twin(wr_id, twin),
            (Some(_), Twins::None) => self.twins = Twins::One(wr_id),
            (Some(_), _) => self.twins = Twins::Deliberate,
        }
    }

    #[cold]
    pub fn take_oldest(&mut self) -> Option<Loan> {
        if let Twins::One(wr_id) = self.twins {
            self.report_twin(wr_id, wr_id);
        }
        self.queued.pop_front()
    }

    fn report_twin(&mut self, wr_id: u64, twin: u64) {
        self.twins = Twins::Reported;
        let queue = self.qpn.map_or_else(|| "SRQ".to_owned(), |qpn| format!("QP {qpn}"));
        Misuse::PostedTwice.report(format_args!(
            "{queue} wr_id {wr_id}: its buffer is posted already, for the receive with wr_id {twin}"
        ));
    }
}
