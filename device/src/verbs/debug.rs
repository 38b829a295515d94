//! `Debug` for the handles. It takes no lock and shows no contents, so it is safe to use anywhere.

use std::fmt::{self, Debug, Formatter};

/// Each type, with the methods whose results it shows.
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
