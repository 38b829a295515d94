//! Turning faults on and off, and carrying out those that are due.

use rxe_core::EventKind;
use rxe_core::fault::FaultAction;

use super::{Arrivals, Engine};
use crate::Faults;

impl Engine {
    pub fn set_faults(&self, faults: &Faults) {
        let faults = &faults.on(&self.identity.name);
        if !faults.is_empty() && self.config.seed.is_none() {
            tracing::warn!("injecting {faults}; repeat with URXE_SEED={}", self.tap.seed);
        }
        self.tap.set(faults);
        self.adapter.rewire(|| self.tap.wire());
        self.show_actions();
    }

    /// Called on the background thread once the tap's deadline has passed.
    pub(super) fn expire_faults(&self) {
        self.tap.flush();
        let mut arrivals = Arrivals::new(self, None);
        let receiver = self.receiver.lock();
        arrivals.deliver_tapped(std::iter::empty());
        drop(receiver);
        arrivals.finish();
        self.show_actions();
    }

    fn show_actions(&self) {
        let _in_order = self.tap.plugging.lock();
        let (mut downs, mut pluggings) = (0, Vec::new());
        self.tap.show_actions(|action| {
            tracing::info!("injected: {action:?}");
            downs += u64::from(action == FaultAction::LinkDown);
            match action {
                FaultAction::LinkDown => self.raise_port_event(EventKind::PortError),
                FaultAction::LinkUp => self.raise_port_event(EventKind::PortActive),
                FaultAction::Event(kind) => self.raise_port_event(kind),
                FaultAction::Removal | FaultAction::Plugging => pluggings.push(action),
                FaultAction::Partition => {}
            }
        });
        if downs > 0 {
            self.adapter.count(|counters| counters.link_downed += downs);
        }
        for action in pluggings {
            if action == FaultAction::Removal { self.remove() } else { self.plug() }
        }
    }

    /// Simulates a hot unplug. The events come last, so that their readers find the device gone and its work
    /// flushed.
    fn remove(&self) {
        self.identity.set_removed(true);
        self.port.unplug();
        self.adapter.fail_all_qps(self.now());
        self.wake_if_due();
        self.raise_port_event(EventKind::DeviceFatal);
        self.with_agent(|agent, _| agent.device_removed());
    }

    /// Brings a removed device back. It is usable before it becomes visible. QPs that failed stay failed.
    fn plug(&self) {
        self.port.plug();
        self.identity.set_removed(false);
        self.raise_port_event(EventKind::PortActive);
    }
}
