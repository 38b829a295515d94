//! Turning faults on and off, and carrying out those that are due.

use rxe_core::EventKind;
use rxe_core::fault::Happening;

use super::{Arrivals, Engine};
use crate::Faults;

impl Engine {
    pub fn set_faults(&self, faults: &Faults) {
        let faults = &faults.on(&self.identity.name);
        if !faults.is_empty() && self.config.seed.is_none() {
            tracing::warn!("injecting {faults}; repeat with URXE_SEED={}", self.tap.seed);
        }
        self.tap.set(faults);
        self.hca.rewire(|| self.tap.wire());
        self.show_happenings();
    }

    /// Called on the background thread once the tap's deadline has passed.
    pub(super) fn expire_faults(&self) {
        self.tap.flush();
        let mut arrivals = Arrivals::new(self, None);
        let receiver = self.receiver.lock();
        arrivals.deliver_tapped(std::iter::empty());
        drop(receiver);
        arrivals.finish();
        self.show_happenings();
    }

    fn show_happenings(&self) {
        let _in_order = self.tap.plugging.lock();
        let (mut downs, mut pluggings) = (0, Vec::new());
        self.tap.show_happenings(|happening| {
            tracing::info!("injected: {happening:?}");
            downs += u64::from(happening == Happening::LinkDown);
            match happening {
                Happening::LinkDown => self.raise_port_event(EventKind::PortError),
                Happening::LinkUp => self.raise_port_event(EventKind::PortActive),
                Happening::Event(kind) => self.raise_port_event(kind),
                Happening::Removal | Happening::Plugging => pluggings.push(happening),
                Happening::Partition => {}
            }
        });
        if downs > 0 {
            self.hca.count(|counters| counters.link_downed += downs);
        }
        for happening in pluggings {
            if happening == Happening::Removal { self.remove() } else { self.plug() }
        }
    }

    /// A hot unplug. Whoever gets one of its events finds the device gone, and its work flushed.
    fn remove(&self) {
        self.identity.set_removed(true);
        self.port.unplug();
        self.hca.fail_all_qps(self.now());
        self.wake_if_due();
        self.raise_port_event(EventKind::DeviceFatal);
        self.with_agent(|agent, _| agent.device_removed());
    }

    /// Whoever finds the device back can use it. The QPs that its removal has failed stay failed.
    fn plug(&self) {
        self.port.plug();
        self.identity.set_removed(false);
        self.raise_port_event(EventKind::PortActive);
    }
}
