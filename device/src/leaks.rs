//! In strict mode, what a program has not destroyed is reported as it exits.

#![allow(unsafe_code)]

use std::sync::{Arc, Weak};

use crate::sync::Mutex;

use crate::engine::Engine;

static WATCHED: urxe_net::ProcessStatic<Mutex<Vec<Weak<Engine>>>> = urxe_net::ProcessStatic::new();

/// A destructor runs after every `atexit` handler, any of which may still tidy up.
#[used]
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = report;

pub(crate) fn watch(engine: &Arc<Engine>) {
    let mut watched = WATCHED.get().lock();
    watched.retain(|engine| engine.strong_count() > 0);
    watched.push(Arc::downgrade(engine));
}

extern "C" fn report() {
    let engines =
        WATCHED.existing().and_then(Mutex::try_lock).map(|watched| watched.clone()).unwrap_or_default();
    let own = engines.iter().filter_map(Weak::upgrade);
    // The exiting thread's locals are gone, and logging needs some.
    for engine in own {
        let reporter = crate::engine::spawn("urxe", move || report_on(&engine));
        let _ = reporter.map(std::thread::JoinHandle::join);
    }
}

fn report_on(engine: &Engine) {
    const MOST_NAMED: usize = 8;
    let qpns = engine.hca.qpns();
    let mut leaked: Vec<_> = qpns.iter().take(MOST_NAMED).map(|qpn| format!("QP {qpn}")).collect();
    leaked.extend((qpns.len() > MOST_NAMED).then(|| format!("{} more QPs", qpns.len() - MOST_NAMED)));
    leaked.extend(engine.quotas.in_use().map(|(what, count)| format!("{what}: {count}")));
    if !leaked.is_empty() {
        tracing::warn!("strict: not destroyed at exit: {}", leaked.join(", "));
    }
}
