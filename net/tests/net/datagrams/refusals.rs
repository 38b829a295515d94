//! Sends that the host itself refuses.

use urxe_net::Route;

use super::hosts;
use crate::fixture::*;

#[test]
fn refused_datagrams_are_counted_and_cost_no_others() {
    on_each_back_end(|io| {
        let (mut near, mut far) = hosts(io);
        shell(
            "nft 'flush ruleset; table inet t { chain o { type filter hook output priority 0; ip daddr 10.0.0.3 drop; }; }'
             ip route replace prohibit fd01::1; ip route replace blackhole fd01::2",
        );
        let v6 = |to| Route::new(ip("fd00::1"), ip(to));
        let refused = [
            Route::new(NEAR_V4, ip("10.0.0.3")),
            Route::new(ip("10.0.0.9"), FAR_V4),
            v6("fd01::1"),
            v6("fd01::2"),
            v6("fd01::3"),
        ];
        for route in refused {
            let open = if route.source.is_ipv4() { Route::new(NEAR_V4, FAR_V4) } else { v6("fd00::2") };
            for (route, serial) in [(open, 1), (route, 2), (route, 2), (route, 2), (open, 3)] {
                near.queue(route, &packet(far.qp, serial, 100));
            }
            assert!(near.sender.try_flush());
            assert_eq!([near.sender.take_refused(), near.sender.take_refused()], [3, 0], "{route:?}");
            assert_eq!([far.next().serial(), far.next().serial()], [1, 3]);
            let identifications = [(); 2].map(|()| near.queue(refused[0], &packet(far.qp, 0, 100)));
            assert_eq!(identifications, [0, 1], "a refusal has turned GSO off");
            near.sender.flush();
            near.sender.take_refused();
        }
        shell("ip link delete near");
    });
}
