//! Logs flushed requests, in one line however many there are.

use std::fmt;

use super::QpState;
use crate::Qpn;
use crate::outbox::Outbox;
use crate::queue::Finished;

/// The flushes that are logged at the info level. A program may post again for each flushed completion,
/// without end.
const MOST_LINES: u8 = 2;

/// The requests that one queue has flushed in one go.
pub(super) struct Flushed {
    queue: &'static str,
    count: u32,
    first_wr_id: u64,
}

impl Flushed {
    /// Completes `requests` and summarises them. Returns `None` if there are none.
    pub fn complete(
        queue: &'static str,
        requests: impl Iterator<Item = Finished>,
        out: &mut Outbox,
    ) -> Option<Self> {
        let mut flushed = None;
        for finished in requests {
            flushed.get_or_insert(Self { queue, count: 0, first_wr_id: finished.completion.wr_id }).count +=
                1;
            out.complete(finished);
        }
        flushed
    }
}

impl fmt::Display for Flushed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self { queue, count: 1, first_wr_id } => write!(f, "{queue} {first_wr_id} is flushed"),
            Self { queue, count, first_wr_id } => {
                write!(f, "{count} {queue}s from {first_wr_id} on are flushed")
            }
        }
    }
}

/// How many lines a QP has logged since it failed.
#[derive(Default)]
pub(super) struct FlushLog(u8);

impl FlushLog {
    pub fn note(&mut self, queues: [Option<Flushed>; 2], qpn: Qpn, state: QpState) {
        if queues.iter().all(Option::is_none) {
            return;
        }
        let what = || queues.iter().flatten().map(Flushed::to_string).collect::<Vec<_>>().join(", and ");
        self.0 = self.0.saturating_add(1);
        match self.0 {
            ..MOST_LINES => tracing::info!("QP {qpn} {}: the QP is in {state:?}", what()),
            MOST_LINES => {
                tracing::info!("QP {qpn} {}, as later posts will be: the QP is in {state:?}", what())
            }
            _ => tracing::debug!("QP {qpn} {}: the QP is in {state:?}", what()),
        }
    }
}
