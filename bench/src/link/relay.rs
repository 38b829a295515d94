//! The thread that carries frames between the two ends of a link, at the times that the queues compute.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::mem;
use std::num::NonZero;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::Link;
use super::frame::{self, Resends};
use super::queue::{Fate, Queue};
use crate::os;

/// The largest read: a GSO batch of 64 KiB with its headers.
const LARGEST: usize = 65 * 1024;
/// A longer frame keeps the buffer that it was read into, and a shorter one is copied out of it.
const WORTH_A_BUFFER: usize = 16 * 1024;
/// Limits the reads from one end in a pass, so that a flood delays neither deliveries nor the other end.
const READS_AT_ONCE: usize = 64;
/// While a line's backlog exceeds this, the thread wakes at this interval instead of for each frame, as a NIC
/// coalesces interrupts. That delays a frame by one tick at most, and does not change the line's rate.
const TICK: Duration = Duration::from_micros(50);
/// How soon an idle thread notices that it should stop.
const LONGEST_SLEEP: Duration = Duration::from_millis(100);
/// A frame that is delivered this long after its time counts as late.
const LATE: Duration = Duration::from_millis(1);
/// A frame that an end has not taken for this long is dropped, as when a guest has not booted yet.
const GIVE_UP: Duration = Duration::from_secs(1);

pub struct Relay {
    state: Arc<Mutex<State>>,
    thread: Option<JoinHandle<()>>,
}

struct State {
    directions: [Direction; 2],
    /// The length of the header before each frame: `virtio_net_hdr` for a tap, 0 for a guest.
    header: usize,
    udp_port: u16,
    /// Buffers of `LARGEST` bytes.
    spare: Vec<Vec<u8>>,
    is_stopped: bool,
}

struct Direction {
    queue: Queue,
    under_way: VecDeque<Frame>,
    /// `None` on a link with offload, where a GSO batch is not split into packets.
    resends: Option<Resends>,
    delivered: u64,
    late: u64,
}

struct Frame {
    due: Duration,
    buffer: Vec<u8>,
    length: usize,
}

impl Relay {
    /// Starts the relay. Each read or write on one of `ends` carries `header` bytes and one frame. Datagrams
    /// to `udp_port` are counted as RoCE.
    pub fn start(link: &Link, ends: [OwnedFd; 2], header: usize, udp_port: u16) -> io::Result<Self> {
        ends.iter().try_for_each(|end| rustix::io::ioctl_fionbio(end, true))?;
        let directions = [link; 2].map(Direction::new);
        let state = Arc::new(Mutex::new(State {
            directions,
            header,
            udp_port,
            spare: Vec::new(),
            is_stopped: false,
        }));
        let (shared, ends) = (Arc::clone(&state), ends.map(File::from));
        let thread = thread::Builder::new().name("relay".to_owned()).spawn(move || {
            if let Err(error) = run(&shared, &ends) {
                eprintln!("urxe: the emulated link has stopped: {error}");
            }
        })?;
        Ok(Self { state, thread: Some(thread) })
    }

    /// Switches to another link, dropping the frames in flight and resetting the counters.
    pub fn change(&self, link: &Link) {
        lock(&self.state).directions = [link; 2].map(Direction::new);
    }

    /// Resets the resend counts and PSNs, since the next run may reuse QP numbers.
    pub fn forget_resends(&self) {
        for resends in lock(&self.state).directions.iter_mut().flat_map(|direction| &mut direction.resends) {
            *resends = Resends::default();
        }
    }

    /// Returns resent RoCE data packets divided by dropped ones, or `None` if none was dropped.
    pub fn resent_per_lost(&self) -> Option<f64> {
        let state = lock(&self.state);
        let [Some(a), Some(b)] = state.directions.each_ref().map(|direction| direction.resends.as_ref())
        else {
            return None;
        };
        let dropped = a.dropped + b.dropped;
        (dropped > 0).then(|| (a.resent + b.resent) as f64 / dropped as f64)
    }

    /// A warning for the report, if more than one frame in twenty was late.
    pub fn lateness(&self) -> Option<String> {
        let [a, b] = &lock(&self.state).directions;
        let percent = (100 * (a.late + b.late)).checked_div(a.delivered + b.delivered)?;
        (percent > 5).then(|| {
            format!("{percent}% of the frames arrived over {LATE:?} late: CPU time was short for this link.")
        })
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        lock(&self.state).is_stopped = true;
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

fn lock(state: &Mutex<State>) -> MutexGuard<'_, State> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}

fn run(state: &Mutex<State>, ends: &[File; 2]) -> io::Result<()> {
    // The programs at both ends may busy-poll. If this thread may not preempt them, `lateness` reports the
    // resulting delays.
    os::try_real_time_priority();
    rustix::thread::set_current_timer_slack(NonZero::new(1))?;
    let start = Instant::now();
    loop {
        let mut state = lock(state);
        if state.is_stopped {
            return Ok(());
        }
        for from in 0..2 {
            state.accept(from, &ends[from], start)?;
            state.deliver(from, &ends[1 - from], start.elapsed());
        }
        let (sleep, is_watching) = state.sleep(start.elapsed());
        drop(state);
        let mut watched = ends.each_ref().map(|end| PollFd::new(end, PollFlags::IN));
        match poll(if is_watching { &mut watched } else { &mut [] }, Timespec::try_from(sleep).ok().as_ref())
        {
            Ok(_) | Err(rustix::io::Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
    }
}

impl Direction {
    fn new(link: &Link) -> Self {
        let queue = Queue::new(link, fastrand::Rng::new());
        Self {
            queue,
            under_way: VecDeque::new(),
            resends: (!link.offload).then(Resends::default),
            delivered: 0,
            late: 0,
        }
    }
}

impl State {
    fn accept(&mut self, from: usize, mut end: &File, start: Instant) -> io::Result<()> {
        let direction = &mut self.directions[from];
        let mut buffer = self.spare.pop().unwrap_or_else(|| vec![0; LARGEST]);
        for _ in 0..READS_AT_ONCE {
            let length = match end.read(&mut buffer) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                length => length?,
            };
            let Some((header, frame)) = buffer[..length].split_at_checked(self.header) else { continue };
            let fate = direction.queue.offer(start.elapsed(), frame::wire_bytes(header, frame));
            if let Some(resends) = &mut direction.resends {
                resends.count(frame, self.udp_port, !matches!(fate, Fate::Arrives(_)));
            }
            if let Fate::Arrives(due) = fate {
                let buffer = match length > WORTH_A_BUFFER {
                    true => mem::replace(&mut buffer, self.spare.pop().unwrap_or_else(|| vec![0; LARGEST])),
                    false => buffer[..length].to_vec(),
                };
                direction.under_way.push_back(Frame { due, buffer, length });
            }
        }
        self.spare.push(buffer);
        Ok(())
    }

    fn deliver(&mut self, from: usize, mut end: &File, now: Duration) {
        let direction = &mut self.directions[from];
        while let Some(frame) = direction.under_way.pop_front_if(|frame| frame.due <= now) {
            match end.write(&frame.buffer[..frame.length]) {
                Ok(_) => {
                    direction.delivered += 1;
                    direction.late += u64::from(now > frame.due + LATE);
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock && now < frame.due + GIVE_UP => {
                    direction.under_way.push_front(frame);
                    return;
                }
                // An end that is down loses its frames.
                Err(_) => {}
            }
            if frame.buffer.len() == LARGEST {
                self.spare.push(frame.buffer);
            }
        }
    }

    /// Returns how long to sleep, and whether a new frame should end the sleep.
    fn sleep(&self, now: Duration) -> (Duration, bool) {
        let firsts = self.directions.iter().filter_map(|direction| direction.under_way.front());
        let Some(due) = firsts.map(|frame| frame.due).min() else { return (LONGEST_SLEEP, true) };
        let is_busy = self.directions.iter().any(|direction| direction.queue.backlog(now) > TICK);
        // A frame that is overdue by a tick is waiting for room at its destination, so retry each tick.
        if is_busy || now > due + TICK {
            (TICK, false)
        } else {
            (due.saturating_sub(now).min(LONGEST_SLEEP), true)
        }
    }
}
