//! One device's threads on a virtual clock, doing what the policy tells them. Packets and posts are only times.

use rxe_core::{Instant, Interval};
use urxe_runtime::policy::{Caller, Departure, Duty, Holder, Lease, Role, ThreadId, WaitKind, WaitStep};

pub const TICK: Interval = Interval::from_micros(1);

#[derive(Clone, Copy, PartialEq)]
enum State {
    /// In the program's own code.
    Running,
    /// In a wait that serves the sockets. The thread does its next round when a packet comes, or at this
    /// time.
    Serving(Instant),
    /// In a wait that does not serve the sockets.
    Asleep,
}

struct Thread {
    caller: Caller,
    state: State,
    /// The packets that have been read for this thread, and that it has yet to see.
    events: usize,
}

pub struct Machine {
    pub now: Instant,
    threads: Vec<Thread>,
    lease: Lease,
    /// The background thread: what it does, and what is going to wake it.
    duty: Duty,
    timer: Instant,
    is_woken: bool,
    pub background_has_cpu: bool,
    /// Each packet in the sockets, with the thread that it is for, and each post that has not left.
    packets: Vec<(Instant, usize)>,
    posts: Vec<Instant>,
    pub longest_wait: Interval,
    /// How often the background thread has run, and how many system calls have sent posts.
    pub wakes: u32,
    pub sends: u32,
}

fn id(thread: usize) -> ThreadId {
    ThreadId::MIN.saturating_add(thread as u64)
}

impl Machine {
    pub fn new(threads: usize) -> Self {
        Self {
            now: Instant::from_nanos(1_000_000_000),
            threads: (0..threads)
                .map(|_| Thread { caller: Caller::NEW, state: State::Running, events: 0 })
                .collect(),
            lease: Lease::default(),
            duty: Duty::Serve,
            timer: Instant::NEVER,
            is_woken: false,
            background_has_cpu: true,
            packets: Vec::new(),
            posts: Vec::new(),
            longest_wait: Interval::ZERO,
            wakes: 0,
            sends: 0,
        }
    }

    pub fn packet_for(&mut self, thread: usize) {
        self.packets.push((self.now, thread));
    }

    pub fn is_running(&self, thread: usize) -> bool {
        self.threads[thread].state == State::Running
    }

    /// Lets the time pass. The background thread runs first, and so takes every packet that wakes it.
    pub fn pass(&mut self, time: Interval) {
        let end = self.now + time;
        while self.now < end {
            self.now = self.now + TICK;
            let oldest =
                self.packets.first().map(|&(at, _)| at).into_iter().chain(self.posts.first().copied()).min();
            self.longest_wait = self.longest_wait.max(self.now.since(oldest.unwrap_or(self.now)));
            self.run_background();
            (0..self.threads.len()).for_each(|thread| self.go_on_waiting(thread));
        }
    }

    fn run_background(&mut self) {
        let has_packet = self.duty == Duty::Serve && !self.packets.is_empty();
        if !self.background_has_cpu || !(self.is_woken || has_packet || self.timer <= self.now) {
            return;
        }
        (self.wakes, self.is_woken, self.timer) = (self.wakes + 1, false, Instant::NEVER);
        if self.duty == Duty::Serve {
            self.read_and_send();
        }
        self.duty = self.lease.duty(self.now);
        match self.duty {
            Duty::Serve => _ = self.read_and_send(),
            Duty::StandBy { until } => self.timer = until,
        }
    }

    /// Returns whether there was a packet.
    fn read_and_send(&mut self) -> bool {
        self.send();
        self.packets.drain(..).map(|(_, thread)| self.threads[thread].events += 1).count() > 0
    }

    fn send(&mut self) {
        self.sends += u32::from(self.posts.drain(..).count() > 0);
    }

    fn unread(&self) -> usize {
        self.threads.iter().map(|thread| thread.events).sum()
    }

    fn role(&self, thread: usize) -> Option<Role> {
        self.lease.holder().filter(|holder| holder.thread == id(thread)).map(|holder| holder.role)
    }

    fn round(&mut self, thread: usize) -> bool {
        let (has_received, role) = (self.read_and_send(), self.role(thread));
        if let Some(role) = self.threads[thread].caller.end_round(has_received, role, self.now) {
            self.renew(thread, role);
        }
        has_received
    }

    fn renew(&mut self, thread: usize, role: Role) {
        let renewal = self.lease.renew(Holder { thread: id(thread), role }, self.now);
        self.timer = renewal.timer.unwrap_or(self.timer);
        self.threads[thread].caller.note_renewal(renewal);
    }

    fn release(&mut self, thread: usize) {
        if self.role(thread).is_some() {
            self.threads[thread].caller.note_release();
        }
        self.is_woken |= self.lease.release(id(thread), self.now);
    }

    /// Returns how many completions it finds.
    pub fn poll(&mut self, thread: usize) -> usize {
        let role = self.role(thread);
        let Thread { caller, events, .. } = &mut self.threads[thread];
        if caller.poll(*events > 0, role, self.now).is_some() {
            self.round(thread);
        }
        self.take_events(thread)
    }

    /// Takes what has been read for the thread, with no call of the device.
    pub fn take_events(&mut self, thread: usize) -> usize {
        std::mem::take(&mut self.threads[thread].events)
    }

    /// A poll of a CQ that no packet is for.
    pub fn poll_empty(&mut self, thread: usize) {
        let role = self.role(thread);
        if self.threads[thread].caller.poll(false, role, self.now).is_some() {
            self.round(thread);
        } else if self.threads[thread].caller.sends_held(self.lease.holder(), self.unread()) {
            self.send();
        }
    }

    pub fn arm(&mut self, thread: usize) {
        let role = self.role(thread);
        if self.threads[thread].caller.arm(role) {
            self.release(thread);
        }
    }

    /// `follows_others` is whether earlier packets of its QP are in flight.
    pub fn post(&mut self, thread: usize, follows_others: bool) {
        let unread = self.unread();
        let is_served = self.duty != Duty::Serve;
        self.posts.push(self.now);
        match self.threads[thread].caller.post(id(thread), self.lease.holder(), unread, is_served) {
            Departure::Held => self.is_woken |= !is_served,
            Departure::Gathered if follows_others => self.is_woken |= !is_served,
            _ => self.send(),
        }
    }

    /// Returns whether there was an event.
    pub fn read_event(&mut self, thread: usize) -> bool {
        let unread = self.unread();
        let Thread { caller, events: events @ 1.., .. } = &mut self.threads[thread] else { return false };
        *events -= 1;
        caller.read_event(unread - 1, self.now);
        true
    }

    /// The thread is in the wait until it [`Self::is_running`] again.
    pub fn wait(&mut self, thread: usize, kind: WaitKind) {
        if self.threads[thread].caller.begin_wait(kind, self.now) {
            self.renew(thread, Role::Waiter);
        }
        self.threads[thread].state = if self.role(thread) == Some(Role::Waiter) {
            State::Serving(self.now)
        } else {
            self.release(thread);
            State::Asleep
        };
        self.go_on_waiting(thread);
    }

    /// A signal handler jumps out of the thread's wait.
    pub fn jump_out(&mut self, thread: usize) {
        self.threads[thread].state = State::Running;
    }

    fn go_on_waiting(&mut self, thread: usize) {
        if let State::Serving(until) = self.threads[thread].state
            && (until <= self.now || !self.packets.is_empty())
        {
            self.threads[thread].caller.round_in_wait(self.now);
            let (has_received, role) = (self.round(thread), self.role(thread));
            let Thread { caller, state, events } = &mut self.threads[thread];
            caller.note_look(has_received, self.now);
            match caller.next_in_wait(role, Instant::NEVER, false, self.now) {
                _ if *events > 0 => {}
                WaitStep::Spin | WaitStep::YieldAndSpin => *state = State::Serving(self.now),
                WaitStep::Sleep(until) => *state = State::Serving(until),
                WaitStep::Stop => {
                    *state = State::Asleep;
                    self.release(thread);
                }
            }
        }
        if self.threads[thread].events > 0 {
            self.threads[thread].state = State::Running;
        }
    }
}
