//! Asynchronous events.

/// What an asynchronous event reports. The values are those of libibverbs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum EventKind {
    /// A CQ overran, which only a strict device lets happen.
    CqError = 0,
    /// A QP failed in a way that no completion reports.
    QpFatal = 1,
    /// The peer sent an invalid request, and the QP failed.
    QpRequestError = 2,
    /// The peer broke an access rule, and the QP failed.
    QpAccessError = 3,
    /// A connected QP got its first packet while only ready to receive.
    CommunicationEstablished = 4,
    /// A QP in the SQD state has finished the requests that it had begun.
    SendQueueDrained = 5,
    /// The device has failed.
    DeviceFatal = 8,
    /// The link came up.
    PortActive = 9,
    /// The link went down.
    PortError = 10,
    /// The LID of an InfiniBand port changed, along with its IPv4 address.
    LidChange = 11,
    /// An SRQ holds fewer receives than its limit.
    SrqLimitReached = 15,
    /// A failed QP takes no more from its SRQ, and all its completions can be polled.
    LastWqeReached = 16,
    /// The GID table changed.
    GidChange = 18,
}

/// Receives an object's events. The handler is called with locks held, so it must not call a verb.
pub type EventHandler = Box<dyn Fn(EventKind) + Send + Sync>;
