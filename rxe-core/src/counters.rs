//! What a device has done so far.

use zerocopy::{FromBytes, Immutable, IntoBytes, transmute_mut, transmute_ref};

use crate::Totals;

macro_rules! counters {
    ($($(#[$doc:meta])* $name:ident,)+) => {
        /// Event counts of one device. Counters that kernel rxe also has use its names.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
        #[repr(C)]
        #[non_exhaustive]
        pub struct Counters {
            $($(#[$doc])* pub $name: u64,)+
            #[doc(hidden)]
            pub totals: Totals,
        }

        impl Counters {
            /// Returns every counter with its name.
            pub fn iter(&self) -> impl Iterator<Item = (&'static str, u64)> + use<> {
                [$((stringify!($name), self.$name)),+].into_iter()
            }
        }
    };
}

counters! {
    /// Packets sent.
    sent_pkts,
    /// Packets that reached a QP.
    rcvd_pkts,
    /// Requests that had been executed already.
    duplicate_request,
    /// Requests that came after a gap.
    out_of_seq_request,
    /// RNR NAKs received.
    rcvd_rnr_err,
    /// RNR NAKs sent.
    send_rnr_err,
    /// Sequence error NAKs received.
    rcvd_seq_err,
    /// ACKs that were not sent because a later one covered them.
    ack_deferred,
    /// Work requests that ran out of retries.
    retry_exceeded_err,
    /// Work requests that ran out of RNR retries.
    retry_rnr_exceeded_err,
    /// Times that a requester went back after a gap or a timeout.
    completer_retry_err,
    /// Packets that this host did not send: too large for their path, or refused by a firewall or a route.
    send_err,
    /// SEND requests completed.
    rdma_sends,
    /// Receives completed.
    rdma_recvs,
    /// Times that the link went down.
    link_downed,
    /// Request packets sent more than once.
    resent_pkts,
    /// Loss probes sent.
    loss_probes,
    /// Packets with a wrong ICRC.
    icrc_errors,
    /// Packets dropped as malformed, or as meant for no QP here.
    stray_pkts,
    /// Datagrams dropped for a wrong Q_Key.
    qkey_violations,
    /// UD and UC messages dropped because no receive was posted.
    out_of_buffer,
    /// Congestion notifications sent.
    cnp_sent,
    /// Congestion notifications received.
    cnp_handled,
    /// Completions that had to wait for room in their CQ.
    cq_stalls,
    /// Work requests discarded by a reset or destroy.
    discarded_wrs,
}

#[doc(hidden)]
impl Counters {
    pub const WORDS: usize = size_of::<Self>() / size_of::<u64>();

    #[inline]
    pub fn words(&self) -> &[u64; Self::WORDS] {
        transmute_ref!(self)
    }

    pub fn add_words(&mut self, words: &[u64]) {
        let own: &mut [u64; Self::WORDS] = transmute_mut!(self);
        own.iter_mut().zip(words).for_each(|(own, word)| *own = own.wrapping_add(*word));
    }

    pub fn add(&mut self, other: &Self) {
        self.add_words(other.words());
    }
}
