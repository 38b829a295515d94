//! Independent implementations agree that the packets are RoCEv2.

use std::collections::BTreeSet;

use urxe_tests::{BACK_ENDS, Link, Signal};

use crate::tools::converse;

/// Messages of several packets, with padding, and the opcodes that they are to show.
const TRAFFIC: [(&str, &[u8]); 6] = [
    ("ibv_rc_pingpong -g 1 -n 2 -s 5001", &[0, 1, 2, 17]),
    ("ib_write_bw -F -x 1 -n 5 -s 5002", &[6, 7, 8]),
    // The first READ is answered as for another stack. Later ones are answered as for a peer known to be
    // urxe.
    ("ib_read_bw -F -x 1 -n 5 -o 1 -s 5003", &[12, 13, 14, 15, 16]),
    ("ib_atomic_bw -F -x 1 -n 5", &[18, 20]),
    ("ibv_uc_pingpong -g 1 -n 2 -s 1", &[36]),
    ("ibv_ud_pingpong -g 1 -n 2 -s 101", &[UD_SEND]),
];
const UD_SEND: u8 = 100;
/// Tells the datagrams of `ibv_ud_pingpong` from hellos.
const PINGPONG_QKEY: &str = "11111111";

#[test]
fn tshark_dissects_every_packet_and_scapy_agrees_on_its_icrc() {
    for io in BACK_ENDS {
        let (a, b) = Link::default().hosts();
        a.disable_segmentation_offload();
        b.disable_segmentation_offload();
        // tshark gives up the right to write into another user's directory.
        a.configure("chmod 1777 .");
        let line = "tshark -i eth0 -l -w wire.pcap -F pcap -P -T fields -e infiniband.bth.opcode -e infiniband.deth.q_key -e _ws.malformed";
        let mut tshark = a.admin(line).args(["-f", "udp port 4791"]).spawn();
        tshark.wait_for("Capture started");
        for (line, _) in TRAFFIC {
            converse(&a, &b, io, line);
        }
        tshark.wait_for(PINGPONG_QKEY);
        tshark.signal(Signal::INT);

        let rows = tshark.succeeds().stdout;
        let opcode = |row: &str| match Vec::from_iter(row.split('\t'))[..] {
            [opcode, _, ""] => opcode.parse().expect(row),
            _ => panic!("tshark finds a malformed packet: {row}"),
        };
        let opcodes: BTreeSet<u8> = rows.lines().map(opcode).collect();
        assert_eq!(opcodes, TRAFFIC.iter().flat_map(|(_, opcodes)| opcodes.iter().copied()).collect());

        a.install("tests/tests/clients/icrc.py");
        let verdict = a.admin("/usr/bin/python3 icrc.py wire.pcap").succeeds().stdout;
        assert_eq!(verdict, format!("{} 0\n", rows.lines().count()));
    }
}
