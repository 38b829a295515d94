//! Tells a process's peers when it exits, as the kernel does when it closes the process's files.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};
use std::{panic, process, thread};

use crate::sync::Mutex;

use crate::engine::Engine;

/// The longest that an exit waits for its goodbyes to be sent. It never waits for answers.
const PATIENCE: Duration = Duration::from_secs(1);

static ENGINES: urxe_net::ProcessStatic<Mutex<Vec<Weak<Engine>>>> = urxe_net::ProcessStatic::new();
/// The process that last added to `ENGINES`. Any other is a forked child that has no ids of its own.
static OWNER: AtomicU32 = AtomicU32::new(0);

pub(super) fn say_goodbye_at_exit(engine: &Arc<Engine>) {
    if OWNER.swap(process::id(), SeqCst) == 0 {
        // SAFETY: the handler is a plain function that does not unwind.
        unsafe { libc::atexit(at_exit) };
    }
    let mut engines = ENGINES.get().lock();
    engines.retain(|engine| engine.strong_count() > 0);
    engines.push(Arc::downgrade(engine));
}

extern "C" fn at_exit() {
    if OWNER.load(SeqCst) == process::id() {
        let _ = panic::catch_unwind(say_goodbye);
    }
}

fn say_goodbye() {
    let start = Instant::now();
    let engines: Vec<_> = ENGINES.get().lock().iter().filter_map(Weak::upgrade).collect();
    for engine in engines {
        // An exit from a signal handler may have interrupted the very call that holds the lock.
        let wait_until = |condition: &dyn Fn() -> bool| {
            while !condition() && start.elapsed() < PATIENCE {
                thread::sleep(Duration::from_millis(1));
            }
            condition()
        };
        if wait_until(&|| engine.gsi.is_free()) {
            engine.with_agent(|agent, now| agent.leave(now));
            wait_until(&|| !engine.with_agent(|agent, _| agent.manager.is_holding_back()));
        }
    }
}
