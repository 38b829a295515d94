//! `urxe fault`, and faults that are limited to a device or a peer.

use urxe_tests::{Host, Process, Signal};

use crate::stat::{assert_says, devices};

fn start(options: &str, function: &str) -> (Host, Process) {
    let host = Host::alone();
    host.compile("rails", &["-rdynamic", "-libverbs", "-lrdmacm"]);
    let program = host.command(&format!("urxe run {options} -- rails {function}")).spawn();
    (host, program)
}

fn fault(host: &Host, program: &Process, options: &str, spec: &str) {
    host.command(&format!("urxe fault {options} {}", program.pid())).arg(spec).succeeds();
}

#[test]
fn a_fault_acts_only_where_it_is_held_to_and_until_it_is_replaced() {
    let (host, mut program) = start("--devices 3 --name Left_0 --fault device=rxe2,loss=100%", "among_three");
    program.wait_for("round 0");
    let arrivals =
        || Vec::from_iter(devices(&host).iter().map(|it| it["counters"]["out_of_buffer"].as_u64().unwrap()));
    let mut expected = [0; 3];
    // In each round, each device sends to both others. The last round would show a surplus arrival from an
    // earlier one.
    for (round, (options, spec, arriving)) in [
        ("", "", [1, 1, 2]),
        ("", "device=left_0, peer=127.0.0.2, loss=100%", [2, 1, 2]),
        ("--device rxe2", "peer=127.0.0.1, cut=1000s", [1, 1, 1]),
        ("--device rxe2", "peer=127.0.0.1, cut=1000s, direction=in", [2, 1, 1]),
        ("", "NONE", [2, 2, 2]),
    ]
    .into_iter()
    .enumerate()
    {
        if !spec.is_empty() {
            fault(&host, &program, options, spec);
        }
        let dropped = || devices(&host)[2]["faults"]["dropped"].as_u64().unwrap_or(0);
        let dropped_before = dropped();
        program.tell("");
        program.wait_for(&format!("round {}", round + 1));
        expected.iter_mut().zip(arriving).for_each(|(sum, more)| *sum += more);
        let cut_here = [2, 0, 2, 1, 0][round];
        program.wait_until(|| arrivals() == expected && dropped() >= dropped_before + cut_here);
        assert!(devices(&host).iter().all(|device| device["link_up"] == true));
    }
}

#[test]
fn a_removed_device_behaves_as_if_unplugged_and_the_other_goes_on() {
    let (host, mut program) = start("--devices 2", "unplugged");
    program.wait_for("ready");
    fault(&host, &program, "", "device=rxe1,remove@10ms");
    program.succeeds();
}

#[test]
fn a_device_that_was_removed_and_closed_can_be_plugged_in_and_used() {
    for (io, spec) in [("uring", "plug"), ("sockets", "plug@10ms")] {
        let (host, mut program) = start(&format!("--io {io}"), "replugged");
        program.wait_for("ready");
        fault(&host, &program, "", "remove");
        program.wait_for("closed");
        // The program may end before the command has its answer.
        host.command(&format!("urxe fault {} {spec}", program.pid())).output();
        program.succeeds();
    }
}

#[test]
fn a_cut_ends_with_none_and_a_removal_does_not() {
    let (host, mut program) = start("--devices 3", "among_three");
    program.wait_for("round 0");
    let links = || Vec::from_iter(devices(&host).iter().map(|device| device["link_up"] == true));
    fault(&host, &program, "--device rxe0", "cut=1000s");
    fault(&host, &program, "--device rxe1", "remove");
    assert_eq!(links(), [false, false, true]);
    fault(&host, &program, "", "none");
    assert_eq!(links(), [true, false, true]);
    assert_says(&host.command("urxe stat").succeeds().stdout, &["! the device has been removed"]);
    fault(&host, &program, "", "plug");
    assert_eq!(links(), [true; 3]);
}

#[test]
fn a_wrong_request_is_named_and_changes_nothing() {
    let (host, mut program) = start("--devices 3", "among_three");
    program.wait_for("round 0");
    let pid = program.pid().to_string();
    let refused = |arguments: &[&str], facts: &[&str]| {
        let output = host.command("urxe fault").args(arguments).output();
        assert_eq!(output.status.code(), Some(1), "{output}");
        assert_says(&output.stderr, facts);
    };
    refused(&[&pid, "loss=1%,los=2%"], &["\"los=2%\""]);
    refused(&[&pid, " "], &["or none"]);
    refused(&[&pid, "device=rxe7,loss=1%"], &["\"device=rxe7\"", "rxe0, rxe1, rxe2"]);
    refused(&["--device", "mlx5_0", &pid, "loss=1%"], &["\"mlx5_0\"", "rxe0, rxe1, rxe2"]);
    refused(&["4194999", "none"], &["no process 4194999"]);
    let idle = host.command("sh -c").arg("exec urxe fault $$ none").output();
    assert_says(&idle.stderr, &["has no device open"]);
    program.signal(Signal::STOP);
    program.wait_until(|| devices(&host).iter().all(|device| device["status"] == "stopped"));
    refused(&[&pid, "loss=1%"], &["is stopped"]);
    program.signal(Signal::CONT);
    assert!(devices(&host).iter().all(|device| device["faults"].is_null()));
}
