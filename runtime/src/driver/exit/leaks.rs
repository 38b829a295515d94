//! In strict mode, what a program has not destroyed is reported as it exits.

use rxe_core::strict::Misuse;

use crate::driver::Engine;

pub(super) fn report(engine: &Engine) {
    const MOST_NAMED: usize = 8;
    let qpns = engine.adapter.qpns();
    let mut leaked: Vec<_> = qpns.iter().take(MOST_NAMED).map(|qpn| format!("QP {qpn}")).collect();
    leaked.extend((qpns.len() > MOST_NAMED).then(|| format!("{} more QPs", qpns.len() - MOST_NAMED)));
    leaked.extend(engine.quotas.in_use().map(|(what, count)| format!("{what}: {count}")));
    if !leaked.is_empty() {
        Misuse::Leak.report(format_args!("not destroyed at exit: {}", leaked.join(", ")));
    }
}
