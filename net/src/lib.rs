//! UDP for urxe: io_uring and socket back ends, GSO, GRO and port sharing.
