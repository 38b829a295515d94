//! A connection from every member to every other. Nothing here ever blocks.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{OwnedFd, RawFd};
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags, SocketFlags};

use super::claims::{RANGES, range_name, unix_socket};
use super::message::{Message, SERVICES_A_MESSAGE};
use super::profile::{Member, Profile};
use crate::descriptor::Private;
use crate::sys;
use crate::timer::Timer;

const LISTENER: u64 = 0;
const TIMER: u64 = 1;
/// What may wait in the kernel for one neighbour.
const SEND_BUFFER: usize = 1 << 20;
/// News for a stopped neighbour is replaced by a fresh introduction once this much waits.
const MAX_OUTBOX: usize = 256;
/// The least that a kernel lets wait on a listener.
const BACKLOG: usize = 128;

pub(super) struct Neighbour {
    socket: Private<OwnedFd>,
    token: u64,
    outbox: VecDeque<Vec<u8>>,
    pub member: Member,
    /// Whether its profile has come. Of a stopped or slow member at most the first range is known.
    pub is_introduced: bool,
}

pub(super) enum Received<'a> {
    Message(&'a [u8]),
    Nothing,
    HangUp,
}

impl Neighbour {
    /// Sends at once or not at all.
    pub fn send(&self, message: &[u8]) -> io::Result<()> {
        net::send(&self.socket, message, SendFlags::NOSIGNAL)?;
        Ok(())
    }

    pub fn receive<'a>(&self, buffer: &'a mut [u8]) -> Received<'a> {
        loop {
            return match net::recv(&self.socket, &mut *buffer, RecvFlags::empty()) {
                // A reset is reported ahead of the last messages.
                Err(Errno::CONNRESET) => continue,
                Err(Errno::AGAIN) => Received::Nothing,
                Ok((0, _)) | Err(_) => Received::HangUp,
                Ok((len, _)) => Received::Message(&buffer[..len]),
            };
        }
    }

    /// Sends what fits, and has `epoll` report when more does.
    fn flush(&mut self, epoll: &Private<OwnedFd>, was_waiting: bool) {
        while let Some(message) = self.outbox.front() {
            if self.send(message).is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock) {
                break;
            }
            self.outbox.pop_front();
        }
        let waiting = !self.outbox.is_empty();
        if waiting != was_waiting {
            let flags = if waiting { EventFlags::IN | EventFlags::OUT } else { EventFlags::IN };
            // Changing a registered descriptor allocates nothing, so it does not fail.
            let _ = epoll::modify(epoll, &self.socket, EventData::new_u64(self.token), flags);
        }
    }
}

pub(super) enum Event {
    Callers,
    Timer,
    Neighbour(u64),
}

pub(super) struct Mesh {
    udp_port: u16,
    /// The user that owns the sockets. The process may have become another since.
    user: u32,
    epoll: Private<OwnedFd>,
    /// Bound to the name of this member's first range.
    listener: Private<OwnedFd>,
    timer: Timer,
    due: Option<Instant>,
    next_token: u64,
    /// Two members that join at once may be connected twice.
    pub neighbours: Vec<Neighbour>,
    /// Callers wait that could not be accepted, for want of descriptors.
    pub has_backlog: bool,
}

impl Mesh {
    /// Listens before it connects, so that of two members that join at once at least one finds the other.
    pub fn join(udp_port: u16, listener: Private<OwnedFd>, me: &Member) -> io::Result<Mesh> {
        let epoll = Private::open(|| epoll::create(epoll::CreateFlags::CLOEXEC))?;
        let timer = Timer::new()?;
        net::listen(&listener, i32::MAX)?;
        // Edge-triggered, or a caller that cannot be accepted would make this member spin.
        epoll::add(&epoll, &listener, EventData::new_u64(LISTENER), EventFlags::IN | EventFlags::ET)?;
        epoll::add(&epoll, timer.fd(), EventData::new_u64(TIMER), EventFlags::IN)?;
        let (next_token, neighbours) = (TIMER + 1, Vec::new());
        let mut mesh = Mesh {
            udp_port,
            user: rustix::process::geteuid().as_raw(),
            epoll,
            listener,
            timer,
            due: None,
            next_token,
            neighbours,
            has_backlog: false,
        };
        mesh.connect_to_unknown_members(me)?;
        Ok(mesh)
    }

    /// Readable when there are [`events`](Mesh::events).
    pub fn raw(&self) -> RawFd {
        self.epoll.raw()
    }

    pub fn events(&mut self) -> Vec<Event> {
        let ready = sys::ready_in_epoll(self.raw());
        let event = |token| match token {
            LISTENER => Event::Callers,
            TIMER => {
                self.set_timer(None);
                Event::Timer
            }
            token => Event::Neighbour(token),
        };
        ready.into_iter().map(event).collect()
    }

    /// Has an [`Event::Timer`] come after `delay`, unless one is due sooner.
    pub fn set_timer_within(&mut self, delay: Duration) {
        if self.due.is_none_or(|due| Instant::now() + delay < due) {
            self.set_timer(Some(delay));
        }
    }

    fn set_timer(&mut self, delay: Option<Duration>) {
        self.due = delay.map(|delay| Instant::now() + delay);
        self.timer.set(delay);
    }

    /// The position of the neighbour that an event was for, after sending it what had to wait.
    pub fn flush_and_find(&mut self, token: u64) -> Option<usize> {
        let position = self.neighbours.iter().position(|neighbour| neighbour.token == token)?;
        let neighbour = &mut self.neighbours[position];
        neighbour.flush(&self.epoll, !neighbour.outbox.is_empty());
        Some(position)
    }

    pub fn remove(&mut self, position: usize) -> Member {
        let neighbour = self.neighbours.remove(position);
        // Closing is not enough while a child that has yet to `exec` holds a copy.
        let _ = epoll::delete(&self.epoll, &neighbour.socket);
        neighbour.member
    }

    /// Each neighbour once.
    pub fn distinct(&self) -> impl Iterator<Item = &Neighbour> {
        let mut seen = std::collections::HashSet::new();
        self.neighbours
            .iter()
            .filter(move |neighbour| neighbour.member.name().is_some_and(|name| seen.insert(name)))
    }

    /// Tells every neighbour, now or when it reads again. `me` must already include the news.
    pub fn announce(&mut self, news: &Message, me: &Member) {
        for neighbour in &mut self.neighbours {
            let waiting = neighbour.outbox.len();
            if waiting < MAX_OUTBOX {
                neighbour.outbox.push_back(news.to_vec());
            } else {
                neighbour.outbox = introduction(me);
            }
            neighbour.flush(&self.epoll, waiting > 0);
        }
    }

    pub fn accept_callers(&mut self, me: &Member) {
        let mut callers = 0;
        let failure = loop {
            let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
            let socket = Private::open(|| net::accept_with(&self.listener, flags));
            match socket.and_then(|socket| self.admit(socket, None, me)) {
                Ok(()) => callers += 1,
                Err(error) => break error,
            }
        };
        // `accept` asks for a descriptor before it looks for a caller.
        self.has_backlog = failure.kind() != io::ErrorKind::WouldBlock
            && sys::poll(&mut [sys::readable(self.listener.raw())], Some(Duration::ZERO));
        if self.has_backlog {
            tracing::debug!(error = %failure, "cannot accept a neighbour");
        }
        // So many gather only while this process is stopped, and later ones may have been turned away.
        if callers >= BACKLOG
            && let Err(error) = self.connect_to_unknown_members(me)
        {
            tracing::warn!(%error, "cannot look for neighbours");
        }
    }

    fn connect_to_unknown_members(&mut self, me: &Member) -> io::Result<()> {
        let mut socket = unix_socket()?;
        for range in RANGES {
            let mut names = self.neighbours.iter().map(|neighbour| neighbour.member.name());
            if me.name() != Some(range)
                && !names.any(|name| name == Some(range))
                && net::connect(&socket, &range_name(self.udp_port, range)?).is_ok()
            {
                self.admit(socket, Some(range), me)?;
                socket = unix_socket()?;
            }
        }
        Ok(())
    }

    /// Hangs up on another user.
    fn admit(&mut self, socket: Private<OwnedFd>, name: Option<u16>, me: &Member) -> io::Result<()> {
        if ![self.user, rustix::process::geteuid().as_raw()].contains(&sys::peer_credentials(&*socket)?.uid) {
            return Ok(());
        }
        net::sockopt::set_socket_send_buffer_size(&socket, SEND_BUFFER)?;
        let token = self.next_token;
        self.next_token += 1;
        epoll::add(&self.epoll, &socket, EventData::new_u64(token), EventFlags::IN)?;
        let profile = Profile { ranges: name.into_iter().collect(), ..Profile::default() };
        let member = Member { profile, services: Vec::new() };
        let mut neighbour =
            Neighbour { socket, token, outbox: introduction(me), member, is_introduced: false };
        neighbour.flush(&self.epoll, false);
        self.neighbours.push(neighbour);
        Ok(())
    }
}

/// The whole state of `me`. The profile comes last, since its arrival marks the introduction as complete.
fn introduction(me: &Member) -> VecDeque<Vec<u8>> {
    let claims = me.services.chunks(SERVICES_A_MESSAGE).map(|services| Message::Claim(services.to_vec()));
    let messages =
        [Message::ReleaseAll].into_iter().chain(claims).chain([Message::Profile(me.profile.clone())]);
    messages.map(|message| message.to_vec()).collect()
}
