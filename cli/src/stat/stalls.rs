//! Describes stalled queues in words.

use urxe::verbs::Qpn;
use urxe_runtime::observe::recorder::wr_id_text as wr_id;
use urxe_runtime::observe::stat::{Completions, CqSnapshot, QpSnapshot, Queue, Snapshot, Stall};

/// A completion that has waited this long is reported as unpolled.
const UNPOLLED_SECONDS: f64 = 0.25;

/// Describes a CQ that blocks work or is not being polled. Returns `None` for a healthy one.
pub fn of_cq(cq: &CqSnapshot) -> Option<String> {
    let (id, used, capacity, seconds) =
        (cq.id, cq.slots.used, cq.slots.capacity, cq.entries.first()?.seconds);
    let state = if used >= capacity { "full" } else { "in use" };
    (cq.users != Some(0) && (seconds >= UNPOLLED_SECONDS || !cq.waiting.is_empty())).then(|| {
        format!("CQ {id} is {state} ({used}/{capacity}), and its oldest entry has not been polled for {seconds:.1} s")
    })
}

/// Describes a CQ that still holds completions although no QP uses it.
pub fn leak(cq: &CqSnapshot) -> Option<String> {
    let (id, used) = (cq.id, cq.slots.used);
    let is_left = cq.users == Some(0) && cq.entries.first()?.seconds >= UNPOLLED_SECONDS;
    is_left.then(|| {
        format!("CQ {id} looks like a leak: no QP uses it, and it still holds {used} of their completions")
    })
}

pub fn of_datagrams(snapshot: &Snapshot) -> Option<String> {
    let count = snapshot.counters.get("out_of_buffer").filter(|&&count| count > 0)?;
    Some(format!("datagrams or UC messages were dropped, as no receive was posted for them: {count} so far"))
}

pub fn holds(completions: &Completions) -> String {
    format!("holds {} of QP {}: {}", counted(completions), Qpn::new(completions.qpn), wr_ids(completions))
}

pub fn waits(completions: &Completions) -> String {
    let (qpn, seconds) = (Qpn::new(completions.qpn), completions.seconds);
    format!(
        "QP {qpn} has waited {seconds:.1} s for room for {}: {}",
        counted(completions),
        wr_ids(completions)
    )
}

fn counted(&Completions { count, queue, failed, .. }: &Completions) -> String {
    let noun = if queue == Queue::Send { "send" } else { "receive" };
    let failures = if failed > 0 { format!(" ({failed} failed)") } else { String::new() };
    format!("{count} {noun}{}{failures}", if count == 1 { "" } else { "s" })
}

fn wr_ids(completions: &Completions) -> String {
    let mut words: Vec<_> = completions.wr_ids.iter().take(4).copied().map(wr_id).collect();
    let left = completions.count.saturating_sub(words.len() as u64);
    words.extend((left > 1).then(|| "...".into()));
    words.extend((left > 0).then(|| wr_id(completions.last_wr_id)));
    format!("wr_id {}", words.join(" "))
}

/// Returns a line for each of a QP's stalls, except a full CQ, which [`of_cq`] reports.
pub fn of_qp(qp: &QpSnapshot) -> impl Iterator<Item = String> {
    let send = || qp.oldest_wr_id.map_or("a send".into(), |id| format!("send wr_id {}", wr_id(id)));
    let reason = move |stall: &Stall| match stall {
        Stall::CqFull => None,
        Stall::PeerNotReady => Some(format!("{} waits, as the peer has no receive posted", send())),
        Stall::PeerSilent => Some(format!("{} waits, as the peer does not answer", send())),
        Stall::NoReceive => Some(match qp.srq {
            Some(srq) => format!("a message from the peer waits, as SRQ {srq} has no receive posted"),
            None => "a message from the peer waits, as no receive is posted".into(),
        }),
        Stall::SqFull => Some("its send queue stays full until a signaled completion is polled".into()),
        Stall::Other => Some("it waits for something that only a newer urxe can name".into()),
    };
    qp.stalls.iter().filter_map(reason).map(|reason| format!("QP {}: {reason}", Qpn::new(qp.qpn)))
}
