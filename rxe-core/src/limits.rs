//! A device's resource limits.

/// The maximum of each resource on a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// Queue pairs.
    pub qps: u32,
    /// Work requests in one queue, shared or not.
    pub work_requests: u32,
    /// Scatter/gather entries in one work request.
    pub sges: u32,
    /// Bytes in one inline work request.
    pub inline_data: u32,
    /// Completion queues.
    pub cqs: u32,
    /// Entries in one completion queue.
    pub cq_entries: u32,
    /// Shared receive queues.
    pub srqs: u32,
    /// Protection domains.
    pub pds: u32,
    /// Address handles.
    pub address_handles: u32,
    /// Memory regions. Memory windows have a separate limit of the same size.
    pub regions: u32,
    /// Reads and atomics in flight on one QP.
    pub rd_atomic: u8,
    /// Multicast groups.
    pub multicast_groups: u32,
    /// QPs in one multicast group.
    pub multicast_qps: u32,
    /// Bytes in one message.
    pub message: u32,
    /// Bytes of device memory.
    pub device_memory: u64,
    /// True if the device is as unforgiving as hardware.
    pub strict: bool,
    /// If the device does the worst that the verbs allow, the seed of its choices.
    pub worst_case: Option<u64>,
}

impl Limits {
    pub(crate) const MOST_RD_ATOMIC: u8 = 128;

    /// Returns the limits of a strict device, which are a typical card's.
    #[doc(hidden)]
    pub fn strict() -> Self {
        Self {
            qps: 1 << 17,
            work_requests: 1 << 15,
            sges: 30,
            inline_data: 512,
            cq_entries: (1 << 22) - 1,
            rd_atomic: 16,
            message: 1 << 30,
            device_memory: 128 << 10,
            strict: true,
            ..Self::default()
        }
    }

    /// Returns the limits of a strict device that does the worst that the verbs allow.
    #[doc(hidden)]
    pub fn worst_case(seed: u64) -> Self {
        Self { worst_case: Some(seed), ..Self::strict() }
    }
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            qps: 1 << 20,
            work_requests: 1 << 20,
            sges: 32,
            inline_data: 1024,
            cqs: 1 << 20,
            cq_entries: 1 << 22,
            srqs: 1 << 20,
            pds: 1 << 20,
            address_handles: 1 << 20,
            regions: 1 << 20,
            rd_atomic: Self::MOST_RD_ATOMIC,
            multicast_groups: 8192,
            multicast_qps: 64,
            message: 1 << 31,
            device_memory: 1 << 20,
            strict: false,
            worst_case: None,
        }
    }
}
