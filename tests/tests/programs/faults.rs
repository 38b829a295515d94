//! `--fault`, `--seed` and `--pcap`, on unmodified programs.

use std::collections::BTreeSet;
use std::fs;

use urxe_tests::{BACK_ENDS, Host, Link, Output};

/// Runs `line` as a server and as its client, each with its options, and returns the client's output.
fn converse(hosts: [&Host; 2], options: [&str; 2], line: &str) -> Output {
    let [server, client] =
        [0, 1].map(|end| hosts[end].command(&format!("urxe run {} -- {line}", options[end])));
    let mut server = server.spawn();
    server.wait_until(|| hosts[0].listens_on(18515));
    let output = client.arg(hosts[0].ipv4().to_string()).succeeds();
    assert!(!server.succeeds().stdout.contains("invalid data"));
    output
}

/// Tab-separated `fields` of each packet in the capture `x.pcap`.
fn dissect(host: &Host, fields: &str) -> Vec<String> {
    let fields = fields.split(' ').flat_map(|field| ["-e", field]);
    let tshark =
        host.command("tshark -r x.pcap -o ip.check_checksum:TRUE -o udp.check_checksum:TRUE -T fields");
    tshark.args(fields).succeeds().stdout.lines().map(String::from).collect()
}

/// How many packets of `x.pcap` have the ICRC that scapy computes, and how many have another.
fn icrc_verdict(host: &Host) -> Vec<usize> {
    host.install("tests/tests/clients/icrc.py");
    let verdict = host.command("/usr/bin/python3 icrc.py x.pcap").succeeds().stdout;
    verdict.split_whitespace().map(|count| count.parse().unwrap()).collect()
}

#[track_caller]
fn assert_refused(host: &Host, options: &[&str], facts: &[&str]) {
    let output = host.command("urxe run").args(options).args(["--", "echo", "started"]).output();
    assert_eq!(
        (output.status.code(), &*output.stdout, output.stderr.lines().count()),
        (Some(1), "", 1),
        "{output}"
    );
    assert!(facts.iter().all(|fact| output.stderr.contains(fact)), "{output}");
}

#[test]
fn programs_get_through_all_faults_at_once() {
    let (a, b) = Link::default().hosts();
    for io in BACK_ENDS {
        let faults =
            "loss=2%,duplicate=2%,reorder=2%,corrupt=2%,delay=100us,direction=both,cut=20ms@300packets";
        let options = ["", &format!("--io {io} --fault {faults}")];
        converse([&a, &b], options, "ib_read_bw -F -n 100 -s 16384");
        converse([&a, &b], options, "ib_write_bw -F -n 100 -s 16384");
    }
}

#[test]
fn the_printed_seed_repeats_the_decisions_of_a_run() {
    let host = Host::alone();
    let run = |seed: &str| {
        let options = format!("--fault loss=3%,corrupt=3% --log rxe_core::fault=debug {seed}");
        let log = converse([&host; 2], ["", &options], "ib_write_bw -F -n 300 -q 2 -s 8192").stderr;
        let seeds: Vec<_> = log.lines().filter_map(|line| Some(line.split_once("repeat with ")?.1)).collect();
        assert_eq!(seeds.len(), 1, "{log}");
        let decisions = log.lines().filter_map(|line| Some(line.split_once("injected: ")?.1.to_owned()));
        // Timing decides how many resends and pings there are.
        let is_in_every_run = |line: &String| line.contains(" Requests ") && !line.contains("repeat");
        (seeds[0].to_owned(), decisions.filter(is_in_every_run).collect::<BTreeSet<_>>())
    };
    let first = run("");
    assert!(first.1.len() > 20, "{first:?}");
    assert_eq!(run(&first.0), first);
    assert_ne!(run("--seed 99999999999").1, first.1);
}

#[test]
fn a_wrong_spec_or_seed_is_refused_before_the_program_starts() {
    let host = Host::alone();
    assert_refused(&host, &["--fault", "loss=1%, delya=5ms"], &["\"delya=5ms\"", "delay"]);
    assert_refused(&host, &["--fault", "loss=1%", "--seed", "abc"], &["\"abc\"", "number"]);
}

#[test]
fn a_capture_shows_each_packet_once_whoever_records() {
    let host = Host::alone();
    // UC neither acknowledges nor resends, so the count is exact. The five packets of a message leave as a batch.
    for options in [["--pcap x.pcap"; 2], ["--pcap x.pcap", ""], ["", "--pcap x.pcap"]] {
        converse([&host; 2], options, "ibv_uc_pingpong -g 1 -n 10 -m 1024 -s 5001");
        let packets = dissect(&host, "infiniband.bth.destqp infiniband.bth.psn");
        assert_eq!((packets.len(), BTreeSet::from_iter(&packets).len()), (100, 100), "{options:?}");
        assert_eq!(icrc_verdict(&host), [100, 0]);
        assert!(dissect(&host, "ip.id").contains(&"0x0004".into()));
    }
}

#[test]
fn tshark_finds_no_fault_in_a_capture_of_either_family() {
    let (a, b) = Link::default().hosts();
    for gid in [0, 1] {
        converse([&a, &b], ["--pcap x.pcap", ""], &format!("ib_read_bw -F -x {gid} -n 5 -o 1 -s 5003"));
        let rows = dissect(&a, "infiniband.bth.opcode sll.pkttype _ws.expert.message");
        let rows: BTreeSet<_> = rows.iter().map(|row| row.trim_end()).filter(|&row| row != "17\t4").collect();
        // An ACK comes only if a READ has waited in the socket. Beside that, there are
        // the hellos, the requests, the responses to the first READ, and those to a peer that is known as a urxe.
        assert_eq!(rows, ["100\t0", "100\t4", "12\t0", "13\t4", "14\t4", "15\t4", "16\t4"].into());
    }
}

#[test]
fn qps_keep_their_source_ports_and_right_icrcs_whichever_end_records() {
    let (a, b) = Link::default().hosts();
    let recording = "--pcap x.pcap --fault delay=100us";
    for (host, options) in [(&a, [recording, ""]), (&b, ["", recording])] {
        converse([&a, &b], options, "ib_write_bw -F -x 1 -q 16 -n 5 -s 2001");
        let packets = dissect(host, "ip.src infiniband.bth.destqp udp.srcport");
        assert_eq!(icrc_verdict(host), [packets.len(), 0]);

        let writer = format!("{}\t", b.ipv4());
        let flows = BTreeSet::from_iter(
            packets.iter().filter_map(|packet| packet.strip_prefix(&writer)?.split_once('\t')),
        );
        let ports = BTreeSet::from_iter(flows.iter().map(|(_, port)| port.parse::<u16>().unwrap()));
        assert!(
            flows.iter().filter(|(qpn, _)| *qpn != "0x000001").count() == 16
                && ports.len() > 1
                && ports.first() >= Some(&0xc000),
            "{flows:?}"
        );
    }
}

#[test]
fn a_capture_shows_the_faults_as_the_wire_has_them() {
    let host = Host::alone();
    let options = "--pcap x.pcap --fault corrupt=10% --seed 1 --log rxe_core::fault=debug";
    let log = converse([&host; 2], ["--pcap x.pcap", options], "ib_write_bw -F -x 1 -n 20 -s 16384").stderr;
    assert_eq!(icrc_verdict(&host)[1], log.matches("injected: corrupt").count());
    assert!(log.contains("injected: corrupt"));
}

#[test]
fn a_file_that_cannot_take_a_capture_is_refused_and_left_alone() {
    let host = Host::alone();
    host.command("sh -c").arg("echo precious > notes; mkfifo pipe").succeeds();
    for (file, cause) in [
        ("/x.pcap", "Permission denied"),
        ("nowhere/x.pcap", "No such file"),
        ("notes", "did not record"),
        ("pipe", "not a regular file"),
    ] {
        assert_refused(&host, &["--pcap", file], &[file, cause, "--pcap"]);
    }
    assert_eq!(fs::read_to_string(host.home().join("notes")).unwrap(), "precious\n");
}
