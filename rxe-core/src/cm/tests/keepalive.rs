//! Peers that are killed, stopped or merely idle.

use super::*;

const CONNECTIONS: usize = 500;

/// Returns a network with many connections, and the client's id of each.
fn connected() -> (Network, Vec<CommId>) {
    let mut net = Network::pair(Transport::Rc, 0);
    let ids = (0..CONNECTIONS as u32).map(|index| net.established(2 * index).0).collect();
    (net, ids)
}

impl Network {
    /// Lets a second pass, and has `host` send its keepalives.
    fn tick(&mut self, host: usize) {
        self.advance_to(self.now + Duration::from_secs(1));
        assert!(self.hosts[host].keepalive_deadline() <= self.now);
        self.hosts[host].keep_alive(self.now);
    }
}

#[test]
fn an_idle_peer_costs_one_exchange_a_second() {
    let (mut net, _) = connected();
    for host in [CLIENT, SERVER, CLIENT] {
        net.tick(host);
        for _question_and_answer in 0..2 {
            let [transmit] = &Vec::from(net.intercept())[..] else { panic!("not one message") };
            net.deliver(transmit);
        }
        assert_eq!(net.deadline(), Instant::NEVER);
    }
    assert_eq!([net.events(CLIENT), net.events(SERVER)], [[], []]);
}

#[test]
fn a_survivor_on_the_peers_host_ends_all_of_its_connections() {
    for (dead, living) in [(CLIENT, SERVER), (SERVER, CLIENT)] {
        let (mut net, _) = connected();
        net.hosts[dead] = Manager::new(1, Mtu::Mtu4096, steering(5), 99);
        net.tick(living);
        assert_eq!(net.events(living), vec![DISCONNECTED; CONNECTIONS]);
        net.tick(living);
        assert_eq!(net.hosts[living].keepalive_deadline(), Instant::NEVER);
    }
}

#[test]
fn a_closed_port_ends_all_connections_of_the_peer() {
    let (mut net, _) = connected();
    while net.hosts[CLIENT].poll_awaiting_answer().is_some() {}
    net.tick(CLIENT);
    let asker = net.hosts[CLIENT].poll_awaiting_answer().unwrap();
    net.hosts[CLIENT].port_unreachable(net.now, asker);
    assert_eq!(net.events(CLIENT), vec![DISCONNECTED; CONNECTIONS]);
}

#[test]
fn a_stopped_peer_is_never_taken_for_dead() {
    let (mut net, _) = connected();
    for _ in 0..200 {
        net.tick(CLIENT);
        assert!(net.intercept().len() <= 2);
    }
    net.run_cut_off(100);
    assert_eq!(net.events(CLIENT), []);
}

#[test]
fn one_forgotten_connection_ends_no_other() {
    let (mut net, ids) = connected();
    net.hosts[CLIENT].release(net.now, ids[0]);
    net.run_cut_off(75);
    net.tick(SERVER);
    assert_eq!(net.events(SERVER), [DISCONNECTED]);
}

#[test]
fn a_keepalive_may_overtake_the_rtu() {
    let mut net = Network::pair(Transport::Rc, 0);
    let (client, _) = net.replied(10);
    net.hosts[CLIENT].confirm(net.now, client).unwrap();
    net.run_cut_off(1);
    net.hosts[CLIENT].keep_alive(net.now);
    net.run(2);
    assert_eq!((net.events(CLIENT), net.events(SERVER)), (vec![], vec![Event::Established]));
}
