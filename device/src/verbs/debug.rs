//! `Debug` for the handles. The impls take no lock and show no contents, so they are safe to use anywhere.

use std::fmt::{self, Debug, Formatter};

/// Implements `Debug` for each type, showing the results of the listed methods.
macro_rules! debug {
    ($($type:ident { $($method:ident),* })+) => {
        $(impl Debug for super::$type {
            fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
                f.debug_struct(stringify!($type))
                    $(.field(stringify!($method), &self.$method()))*
                    .finish_non_exhaustive()
            }
        })+
    };
}

debug! {
    AddressHandle {}
    Buffer { addr, len }
    CompletionChannel {}
    Context { device, io }
    Cq {}
    Device { name, netdev }
    DeviceMemory { len }
    FastRegion { rkey }
    MemoryRegion { lkey }
    MemoryWindow { rkey }
    Pd {}
    Qp { qpn }
    QpInit {}
    Srq { number }
    Xrcd {}
}

impl Debug for super::SendQueue<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.debug_struct("SendQueue").finish_non_exhaustive()
    }
}
