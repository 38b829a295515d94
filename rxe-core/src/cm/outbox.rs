//! Sends MADs, and retransmits those that need an answer until it arrives.

use std::collections::{BTreeSet, HashMap, HashSet, VecDeque};
use std::net::IpAddr;
use std::time::Duration;

use super::mad::{MAX_RETRIES, RESPONSE_TIMEOUT, SERVICE_TIMEOUT};
use super::{CommId, Mad};
use crate::time::ib_timeout;
use crate::wire::GSI_QKEY;
use crate::wire::{Body, Envelope, Header, Position, Service, icrc};
use crate::{Extra, Instant, Psn, Qpn, Route};

/// The timeout exponent for the first retransmission: 0.54 s. The wait then doubles up to the response
/// timeout.
const FIRST_TIMEOUT: u8 = 17;
/// At most this many new messages go unanswered at once, so that a thousand connections made
/// together do not overrun the peer's socket.
pub(super) const WINDOW: usize = 64;
/// A program may take any time to answer, so a full window reopens after this long.
const WINDOW_TIMEOUT: Duration = Duration::from_millis(10);
/// A request to a port with no listener is retried after 4 ms, then 8 ms, and so on, for a quarter of a
/// second in all. Programs such as perftest start to listen and to connect at the same moment, and rely on
/// the kernel's client being the slower.
const FIRST_LISTENER_WAIT: Duration = Duration::from_millis(4);
const LISTENER_WAITS: u8 = 6;

/// A MAD for QP 1 at `remote`.
#[derive(Clone, Debug)]
pub struct Transmit {
    pub local: IpAddr,
    pub remote: IpAddr,
    pub traffic_class: u8,
    pub mad: Mad,
}

impl Transmit {
    /// Builds the whole UDP payload, to be sent from an ordinary socket with IPv4 identification 0.
    pub fn packet(&self, source_port: u16, destination_port: u16) -> Vec<u8> {
        let service = Service::Ud { qkey: GSI_QKEY, source_qp: Qpn::GSI };
        let header = Header::new(service, Qpn::GSI, Psn::default(), Body::Send(Position::Only, Extra::None));
        let mut headers = [0; Header::MOST_BYTES];
        let len = header.write(self.mad.len(), &mut headers);
        let mut packet = [&headers[..len], &self.mad, &[0; icrc::ICRC_LEN]].concat();
        let route = Route::new(self.local, self.remote);
        icrc::seal(&Envelope { route, source_port, destination_port }, 0, &mut packet);
        packet
    }
}

struct Unanswered {
    transmit: Transmit,
    first_sent: Instant,
    /// The time of the next retransmission, or `NEVER` while the message waits for the window.
    due: Instant,
    timeout: u8,
    give_up: Instant,
    acknowledged: bool,
    listener_waits: u8,
}

#[derive(Default)]
pub(super) struct Outbox {
    ready: VecDeque<Transmit>,
    unanswered: HashMap<CommId, Box<Unanswered>>,
    timers: BTreeSet<(Instant, CommId)>,
    window: HashSet<CommId>,
    window_opens: Instant,
    waiting: VecDeque<CommId>,
}

fn total_wait(timeout: u8) -> Duration {
    (ib_timeout(timeout) * (u32::from(MAX_RETRIES) + 1)).into()
}

impl Outbox {
    pub fn send_once(&mut self, transmit: Transmit) {
        self.ready.push_back(transmit);
    }

    /// Sends a message and retransmits it, replacing whatever `id` was retransmitting.
    pub fn send_until_answered(&mut self, now: Instant, id: CommId, transmit: Transmit) {
        self.stop(now, id);
        let give_up = now + total_wait(RESPONSE_TIMEOUT);
        let message = Unanswered {
            transmit,
            first_sent: now,
            due: Instant::NEVER,
            timeout: FIRST_TIMEOUT,
            give_up,
            acknowledged: false,
            listener_waits: 0,
        };
        self.unanswered.insert(id, Box::new(message));
        self.waiting.push_back(id);
        self.fill_window(now);
    }

    /// Stops retransmitting the message of `id`, and returns it.
    pub fn stop(&mut self, now: Instant, id: CommId) -> Option<Transmit> {
        let message = self.unanswered.remove(&id)?;
        self.timers.remove(&(message.due, id));
        self.window.remove(&id);
        self.fill_window(now);
        Some(message.transmit)
    }

    /// Handles an MRA, by which the peer asks for more time. Retransmissions continue, since their answers
    /// show that the peer is alive.
    pub fn extend(&mut self, now: Instant, id: CommId, service_timeout: u8) {
        if let Some(message) = self.unanswered.get_mut(&id) {
            let timeout = service_timeout.min(SERVICE_TIMEOUT);
            let asked = (now + ib_timeout(timeout)).min(message.first_sent + total_wait(timeout));
            message.give_up = message.give_up.max(asked);
            message.acknowledged = true;
        }
    }

    /// Returns the message of `id`, if it has had no answer at all, not even an MRA.
    pub fn unheard(&self, id: CommId) -> Option<&Transmit> {
        self.unanswered.get(&id).filter(|message| !message.acknowledged).map(|message| &message.transmit)
    }

    /// Schedules a retry of a request for which nobody listens. Returns false if the retries are used up.
    pub fn wait_for_listener(&mut self, now: Instant, id: CommId) -> bool {
        let Some(message) =
            self.unanswered.get_mut(&id).filter(|message| message.listener_waits < LISTENER_WAITS)
        else {
            return false;
        };
        self.timers.remove(&(message.due, id));
        (message.due, message.timeout) =
            (now + FIRST_LISTENER_WAIT * (1 << message.listener_waits), FIRST_TIMEOUT);
        message.listener_waits += 1;
        self.timers.insert((message.due, id));
        true
    }

    fn fill_window(&mut self, now: Instant) {
        if now >= self.window_opens {
            self.window.clear();
        }
        while self.window.len() < WINDOW
            && let Some(id) = self.waiting.pop_front()
        {
            if self.unanswered.get(&id).is_some_and(|message| message.due == Instant::NEVER) {
                self.window.insert(id);
                self.window_opens = now + WINDOW_TIMEOUT;
                self.transmit(now, id);
            }
        }
    }

    fn transmit(&mut self, now: Instant, id: CommId) {
        let Some(message) = self.unanswered.get_mut(&id) else { return };
        message.due = (now + ib_timeout(message.timeout)).min(message.give_up);
        message.timeout = (message.timeout + 1).min(RESPONSE_TIMEOUT);
        self.timers.insert((message.due, id));
        self.ready.push_back(message.transmit.clone());
    }

    /// Retransmits the messages that are due. Stops at one that has timed out for good, and returns its id.
    pub fn next_given_up(&mut self, now: Instant) -> Option<CommId> {
        self.fill_window(now);
        while let Some(&(_, id)) = self.timers.first().filter(|(due, _)| *due <= now) {
            self.timers.pop_first();
            if self.unanswered.get(&id).is_some_and(|message| message.give_up <= now) {
                self.stop(now, id);
                return Some(id);
            }
            self.transmit(now, id);
        }
        None
    }

    pub fn deadline(&self) -> Instant {
        let repeat = self.timers.first().map_or(Instant::NEVER, |&(due, _)| due);
        if self.waiting.is_empty() { repeat } else { repeat.min(self.window_opens) }
    }

    pub fn is_holding_back(&self) -> bool {
        !self.waiting.is_empty()
    }

    pub fn poll(&mut self) -> Option<Transmit> {
        self.ready.pop_front()
    }
}
