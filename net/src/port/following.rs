//! Keeps a port in step with its link, and tries again what cannot be done at once.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Release;
use std::time::{Duration, Instant};

use super::{Port, State};
use crate::endpoint::{self, Endpoint, Failure};
use crate::link::Survey;
use crate::netlink::Address;
use crate::socket::UdpSocket;
use crate::{Error, Notice, lock};

/// The wait before the first retry. It lets a socket that has just been closed leave the io_uring and other threads'
/// polls.
const FIRST_RETRY: Duration = Duration::from_millis(10);
/// The wait doubles up to this. A failure that has lasted so long gets its one warning.
const LAST_RETRY: Duration = Duration::from_millis(640);

#[derive(Clone, Copy)]
pub(super) struct Retry {
    due: Instant,
    wait: Duration,
    has_warned: bool,
}

impl Port {
    /// Looks at the link again, binds its new addresses and closes those that have gone.
    pub(crate) fn follow_link(&self) {
        let mut state = lock(&self.state);
        if state.is_unplugged {
            return;
        }
        let failures = self.try_to_follow(&mut state).unwrap_or_else(|error| vec![major(error)]);
        let last = state.retry.take();
        let Some(Failure { error, is_minor }) = failures.into_iter().min_by_key(|failure| failure.is_minor)
        else {
            return;
        };
        let wait = last.map_or(FIRST_RETRY, |last| LAST_RETRY.min(2 * last.wait));
        let mut has_warned = last.is_some_and(|last| last.has_warned);
        if wait == LAST_RETRY && !is_minor && !std::mem::replace(&mut has_warned, true) {
            tracing::warn!(
                "the device on {} lags behind a change of the network, and keeps trying: {error}",
                state.view.link.name
            );
        }
        state.retry = Some(Retry { due: Instant::now() + wait, wait, has_warned });
        self.has_timers.store(true, Release);
    }

    /// Closes the sockets of all addresses until [`Self::plug`], so that they take no packet that another device would answer.
    pub fn unplug(&self) {
        let mut state = lock(&self.state);
        (state.is_unplugged, state.retry) = (true, None);
        self.close_all_but(&mut state, &[]);
    }

    /// Undoes [`Self::unplug`].
    pub fn plug(&self) {
        lock(&self.state).is_unplugged = false;
        self.follow_link();
        self.wake();
    }

    /// Retries [`Self::follow_link`] if that is due, and returns the time of the next retry.
    pub(super) fn follow_link_if_due(&self, now: Instant) -> Option<Instant> {
        let due = || lock(&self.state).retry.map(|retry| retry.due);
        if due()? <= now {
            self.follow_link();
        }
        due()
    }

    fn try_to_follow(&self, state: &mut State) -> Result<Vec<Failure>, Error> {
        let before = state.view.link.clone();
        let mut survey = Survey::next(&self.config, &before, &state.addresses())?;
        // An address that has moved to another interface needs the ports that its old sockets hold.
        self.close_all_but(state, &survey.addresses);
        let mut failures = self.bind_new(state, &mut survey);
        // The link-local address may be the one that could not be bound.
        survey.awaits_ipv6 |= !failures.is_empty();
        survey.lay_out(&mut state.layout);
        self.config.gid_indexes.store(&state.layout);

        let after = Arc::new(survey.link);
        if after != before || *survey.host != *state.view.host {
            self.publish(state, after.clone(), survey.host.into());
        }
        failures.extend(self.rejoin_groups(state).err().map(major));
        failures.extend(self.renew_claims(state).err().map(major));
        if HashSet::<_>::from_iter(state.sockets().map(Arc::as_ptr))
            != state.view.sockets.iter().map(Arc::as_ptr).collect()
        {
            self.publish_sockets(state);
        }
        if after != before {
            self.wakeup.post(Notice::LinkChanged { before, after });
        }
        Ok(failures)
    }

    /// Closes the sockets of all addresses but `kept`, in place. Dropping them would not free their ports, since an
    /// idle sender keeps its old view for any length of time.
    fn close_all_but(&self, state: &mut State, kept: &[Address]) {
        let is_lost = |endpoint: &mut Endpoint| !kept.contains(&endpoint.address);
        let lost: Vec<_> = state.endpoints.extract_if(.., is_lost).collect();
        if lost.is_empty() {
            return;
        }
        self.member.set_steered(state.endpoints.iter().filter_map(Endpoint::steered));
        self.publish_sockets(state);
        for socket in lost.iter().flat_map(Endpoint::sockets) {
            // Any descriptor that is no socket would do. The timer's is at hand even if none is free.
            if let Err(error) = socket.close_in_place(self.timer.fd()) {
                tracing::debug!(%error, local = %socket.local, "a socket stays open until its last user lets go");
            }
        }
    }

    fn bind_new(&self, State { endpoints, ranges, .. }: &mut State, survey: &mut Survey) -> Vec<Failure> {
        let (link, count) = (survey.link.clone(), endpoints.len());
        let bind = |address, range| UdpSocket::of_range(&link, address, self.member.ports.of(range));
        let bind_ranges = |address| ranges.iter().map(|&range| bind(address, range)).collect();
        // Waiting for a held port would hold up the traffic of the other addresses.
        let failures = endpoint::bind(survey, endpoints, (self.udp_port(), Duration::ZERO), bind_ranges);
        if endpoints.len() > count {
            self.member.set_steered(endpoints.iter().filter_map(Endpoint::steered));
        }
        failures
    }

    /// Joins the multicast groups again if the interface has been deleted and made anew, which loses its memberships.
    fn rejoin_groups(&self, State { view, groups, .. }: &mut State) -> Result<(), Error> {
        for (&address, group) in
            groups.iter_mut().filter(|(_, group)| group.socket.ifindex != view.link.ifindex)
        {
            let old = std::mem::replace(&mut group.socket, self.group_socket(view, address)?);
            old.leave();
        }
        Ok(())
    }
}

fn major(error: Error) -> Failure {
    Failure { error, is_minor: false }
}
