//! A thread that does the part of an exit which takes locks and allocates.
//!
//! The thread is started in advance, since starting one allocates too. If it needs a lock that the exiting thread holds,
//! it hangs, but the exit goes on after a time limit.

use std::sync::atomic::{AtomicU8, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle, Thread};

use super::{WORKER_WAIT, leaks, retry};
use crate::Result;
use crate::driver::Engine;
use crate::os::sync::Mutex;
use crate::os::{os_error, spawn};

const DISCONNECT: u8 = 1;
const REPORT_LEAKS: u8 = 2;
const STOP: u8 = 4;

#[derive(Default)]
pub(super) struct Worker {
    /// The pending tasks, as bits. The thread clears a bit once that task is done.
    tasks: Arc<AtomicU8>,
    thread: OnceLock<Thread>,
    handle: Mutex<Option<JoinHandle<()>>>,
}

impl Worker {
    /// Starts the thread, unless it has been started before.
    pub fn start(&self, engine: &Arc<Engine>) -> Result<()> {
        let mut handle = self.handle.lock();
        if self.thread.get().is_none() {
            let (engine, tasks) = (engine.clone(), self.tasks.clone());
            let started = spawn("urxe-exit", move || run(&engine, &tasks))
                .map_err(|error| os_error("start a thread", error))?;
            self.thread.get_or_init(|| started.thread().clone());
            *handle = Some(started);
        }
        Ok(())
    }

    pub fn request_shutdown(&self, report_leaks: bool) {
        self.assign(if report_leaks { DISCONNECT | REPORT_LEAKS } else { DISCONNECT });
    }

    pub fn is_idle(&self) -> bool {
        self.tasks.load(SeqCst) == 0
    }

    pub fn stop(&self) {
        self.assign(STOP);
        let handle = self.handle.lock().take();
        if let Some(handle) = handle.filter(|handle| handle.thread().id() != thread::current().id()) {
            let _ = handle.join();
        }
    }

    fn assign(&self, tasks: u8) {
        if let Some(thread) = self.thread.get() {
            self.tasks.fetch_or(tasks, SeqCst);
            thread.unpark();
        }
    }
}

fn run(engine: &Engine, tasks: &AtomicU8) {
    while let assigned = tasks.load(SeqCst)
        && assigned & STOP == 0
    {
        if assigned & DISCONNECT != 0 {
            disconnect_all(engine);
        }
        if assigned & REPORT_LEAKS != 0 && engine.config.strict {
            leaks::report(engine);
        }
        tasks.fetch_and(!assigned, SeqCst);
        thread::park();
    }
}

fn disconnect_all(engine: &Engine) {
    engine.with_agent(|agent, now| agent.leave(now));
    // The connection manager sends only a window of messages at a time. The background thread, which would send the
    // rest, may be stuck behind the exiting thread, so they are sent from here.
    retry(WORKER_WAIT, || {
        engine.with_agent(|agent, now| {
            agent.manager.handle_timeout(now);
            (!agent.manager.is_holding_back()).then_some(())
        })
    });
}
