//! Explains in words why a request's completion has or has not arrived.

use rxe_core::history::{CqId, What};
use serde::Serialize;
use urxe::verbs::Qpn;
use urxe_runtime::observe::recorder::{Entry, Fate, Request, Step, Wait, wr_id_text};
use urxe_runtime::observe::stat::Queue;

use super::process::{Latest, TracedProcess};
use super::symbols::{Frame, Symbols};

/// How many of a request's latest packets are searched for the peer's answer. An older answer no longer
/// describes the peer.
const RECENT_PACKETS: usize = 6;

/// One explanation. Its field names appear in `--report`, and so must never change.
#[derive(Serialize)]
pub struct Explanation {
    pub pid: u32,
    pub text: String,
    /// The call that is likeliest to be at fault.
    pub call: Vec<Frame>,
    /// The lines that go under the text.
    pub details: Vec<String>,
}

impl Explanation {
    pub fn lines(&self) -> impl Iterator<Item = String> {
        [format!("  {}", self.text)].into_iter().chain(self.details.iter().map(|line| format!("  {line}")))
    }
}

/// The reason in words, and the recorded call that caused it.
type Reason<'a> = (String, Option<&'a Entry>);

impl<'a> TracedProcess<'a> {
    fn explanation(
        &self,
        text: String,
        callers: &[u64],
        story: &[Step],
        symbols: &mut Symbols,
    ) -> Explanation {
        let modules = &self.recording.modules;
        let place = symbols.place(modules, callers).map(|place| format!("  see {place}"));
        let details =
            place.into_iter().chain(Step::lines(story, |callers| symbols.place(modules, callers))).collect();
        Explanation { pid: self.pid, text, call: symbols.frames(modules, callers), details }
    }

    /// Explains what happened to `request`. `more` is the number of similar requests that it stands for.
    pub fn explain(&self, request: &Request, more: usize, symbols: &mut Symbols) -> Explanation {
        let (reason, call) = self.reason(request);
        let owner = if request.qpn == Qpn::default() { "SRQ".into() } else { format!("QP {}", request.qpn) };
        let more = if more > 0 { format!(" (and {more} more like it)") } else { String::new() };
        let text = format!("{owner} wr_id {}{more}: {reason}", wr_id_text(request.wr_id));
        self.explanation(
            text,
            &call.map(|call| call.callers).unwrap_or_default(),
            &self.history.story(request),
            symbols,
        )
    }

    /// Explains what each of the program's waiting threads is waiting for.
    pub fn explain_waits(&self, symbols: &mut Symbols) -> Vec<Explanation> {
        let mut waits = Vec::new();
        for blocked in self.blocked.iter().filter(|blocked| blocked.wait == Wait::Acknowledgement) {
            waits.push((crate::stat::UNACKNOWLEDGED.to_owned(), blocked.callers));
        }
        let callers = |at: Option<usize>| at.map(|at| self.entry(at).callers).unwrap_or_default();
        for (id, _) in self.awaited() {
            waits.push(match self.latest(id) {
                latest if latest.is_armed() => {
                    (format!("{id} is armed, and waits for a completion"), callers(latest.arming))
                }
                latest => (format!("the program polls {id}, and finds nothing"), callers(latest.poll)),
            });
        }
        if self.sleeps_on_a_channel() && self.awaited().next().is_none() {
            let text =
                "a thread sleeps in ibv_get_cq_event, and no CQ is armed; arm a CQ again after each event";
            waits.push((
                text.into(),
                callers(self.cqs.iter().filter_map(|&(id, _)| self.latest(id).arming).max()),
            ));
        }
        waits.into_iter().map(|(text, callers)| self.explanation(text, &callers, &[], symbols)).collect()
    }

    fn reason(&self, request: &Request) -> Reason<'a> {
        let (post, last) = (self.history.post_of(request), self.entry(request.last()));
        let cq = self.history.cq_of(request);
        let cq_name = cq.map_or("its CQ".into(), |cq| cq.to_string());
        let outcome = match request.status {
            0 => "it has succeeded".into(),
            status => format!("it has failed with IBV_WC_{}", What::status_name(status)),
        };
        match request.fate {
            Fate::Refused => {
                (format!("it has no completion, as the device never took it ({})", last.event.what), post)
            }
            Fate::Pending if request.queue == Queue::Send => (self.why_unfinished(request), post),
            Fate::Pending => ("no message has completed this receive yet".into(), post),
            Fate::Retired => {
                ("it has succeeded, and has no completion, as it lacks IBV_SEND_SIGNALED".into(), post)
            }
            Fate::Discarded | Fate::Withdrawn => self.why_discarded(request),
            Fate::Lost => {
                (format!("its completion is lost, as {cq_name} has overrun; poll sooner or enlarge it"), post)
            }
            Fate::AwaitsRoom => (
                format!(
                    "{outcome}, but {cq_name} was full, so its completion comes once the older ones are polled"
                ),
                post,
            ),
            Fate::InCq => {
                let (why, call) = cq.map(|cq| self.why_unpolled(request, cq)).unwrap_or_default();
                (format!("{outcome}, and its completion lies in {cq_name}{why}"), call)
            }
            Fate::Polled => (format!("{outcome}, and the program has polled its completion"), Some(last)),
        }
    }

    fn why_unfinished(&self, request: &Request) -> String {
        let is_ahead = |other: &&Request| {
            (other.qpn, other.queue, other.fate) == (request.qpn, Queue::Send, Fate::Pending)
                && other.own[0] < request.own[0]
        };
        if let Some(oldest) = self.history.requests.iter().find(is_ahead) {
            return format!(
                "it waits behind wr_id {}: {}",
                wr_id_text(oldest.wr_id),
                self.why_unfinished(oldest)
            );
        }
        let later = self.recording.entries[request.own[0]..].iter().map(|entry| &entry.event);
        let packets: Vec<_> =
            later.filter(|event| self.history.is_packet_of(request, event)).map(|it| it.what).collect();
        let mut latest = packets.iter().rev().take(RECENT_PACKETS).filter_map(|what| what.packets());
        let answer = latest.find(|packets| packets.is_response());
        let qp = self.qps.get(&request.qpn);
        match packets.last() {
            _ if answer.is_some_and(|answer| answer.is_rnr_nak()) => {
                "the peer has no receive posted for it".into()
            }
            _ if packets.iter().rev().take(2).any(|what| matches!(what, What::Dropped(_))) => {
                "an injected fault has dropped its latest packet".into()
            }
            Some(What::Received(_)) => "it is under way".into(),
            Some(_) => "it has been sent, and the peer has not answered".into(),
            None => match qp.map(|qp| &*qp.state) {
                Some("RTS") | None => "it waits for its turn to be sent".into(),
                Some(state) => format!("it has not been sent, as its QP is in {state}"),
            },
        }
    }

    fn why_discarded(&self, request: &Request) -> Reason<'a> {
        let is_change = |entry: &&Entry| {
            entry.event.qpn == request.qpn && matches!(entry.event.what, What::Moved(_) | What::Destroyed(_))
        };
        let mut changes = self.recording.entries[..request.last()].iter().rev().filter(is_change);
        let (change, before) = (changes.next(), changes.next());
        let what = if request.fate == Fate::Discarded { "it" } else { "its completion" };
        let advice = "move the QP to ERR and poll to the end first";
        match (change.map(|change| change.event.what), before.map(|before| before.event.what)) {
            (Some(What::RESET), Some(What::Destroyed(_))) => {
                (format!("{what} was discarded as its QP was destroyed; {advice}"), before)
            }
            (Some(What::RESET) | None, _) => {
                (format!("{what} was discarded as its QP was reset; {advice}"), change)
            }
            _ => {
                (format!("{what} was discarded as its QP was connected anew; poll to the end first"), change)
            }
        }
    }

    fn why_unpolled(&self, request: &Request, cq: CqId) -> Reason<'a> {
        let (latest @ Latest { arming, event, poll }, came) = (self.latest(cq), Some(request.last()));
        let entry = |at: Option<usize>| at.map(|at| self.entry(at));
        let is_choosy =
            matches!(entry(arming).map(|it| it.event.what), Some(What::Armed { solicited_only: true, .. }));
        match (latest.is_armed(), arming) {
            (true, _) if arming > came => (
                ", which was armed only after that and so raises no event; poll once more after arming"
                    .into(),
                entry(arming),
            ),
            (true, _) if is_choosy => {
                (", which is armed for solicited completions only".into(), entry(arming))
            }
            (false, Some(_)) if event < came => {
                (", which has not been armed again since its last event".into(), entry(arming))
            }
            _ if poll > came => {
                (", of which the program has since polled only older ones".into(), entry(poll))
            }
            _ => (", which the program has not polled since".into(), entry(poll)),
        }
    }
}
