//! The example's server and client, on a bad link.

#[path = "../../examples/key_value/client.rs"]
mod client;
#[path = "../../examples/key_value/message.rs"]
mod message;
#[path = "../../examples/key_value/server.rs"]
mod server;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use client::Client;
use server::Store;
use urxe::{Connection, Context, Options};

use crate::{device, device_on, inject, listen, on_tokio, until};

/// The server's device, address and store, and a device for clients.
fn start(options: Options) -> (Context, SocketAddr, Store, Context) {
    let (server, store) = (device(), Store::default());
    let (listener, clients) = (listen(&server, options), device_on(server.udp_port()));
    let address = listener.local_address();
    tokio::spawn(server::serve(listener, store.clone()));
    (server, address, store, clients)
}

/// Returns how many sessions hold the store. The other two references are the test's and the server loop's.
fn sessions(store: &Store) -> usize {
    Arc::strong_count(store) - 2
}

#[test]
fn values_survive_a_bad_link_and_no_session_outlives_its_client() {
    on_tokio(async {
        let (server, address, store, clients) = start(Options::default());
        let faults = "loss=2%,duplicate=2%,reorder=2%,corrupt=1%";
        inject(&server, &format!("{faults},cut=30ms@2000packets"));
        inject(&clients, faults);
        let tasks = (0..8).map(|number| {
            let (context, mut random) = (clients.clone(), fastrand::Rng::with_seed(number));
            tokio::spawn(async move {
                let mut client = Client::connect(&context, address).await.unwrap();
                for round in 0..20 {
                    let (key, mut value) = (format!("{number}/{round}"), vec![0; random.usize(..200_000)]);
                    random.fill(&mut value);
                    assert_eq!(client.get(&key).await.unwrap(), None);
                    client.put(&key, &value).await.unwrap();
                    assert!(client.get(&key).await.unwrap() == Some(value), "{key} has changed");
                }
            })
        });
        for task in tasks.collect::<Vec<_>>() {
            task.await.unwrap();
        }
        until(|| sessions(&store) == 0);
        let counters = server.counters().unwrap();
        assert!(
            counters.resent_pkts > 0 && counters.icrc_errors > 0 && counters.link_downed == 1,
            "{counters:?}"
        );
        assert_eq!(store.lock().unwrap().len(), 160);
    });
}

#[test]
fn a_client_that_goes_silent_or_talks_nonsense_costs_only_its_own_session() {
    on_tokio(async {
        let (server, address, store, clients) =
            start(Options::default().keepalive(Duration::from_millis(10)));
        let mut good = Client::connect(&clients, address).await.unwrap();
        good.put("key", b"value").await.unwrap();

        let refused = Connection::connect_to_async(&clients, address, b"kv0", Options::default()).await;
        assert!(refused.unwrap_err().private_data.starts_with(message::VERSION));
        let mut wrong = Connection::connect_to_async(&clients, address, message::VERSION, Options::default())
            .await
            .unwrap();
        let reply = wrong.send("?").and_then(|_| wrong.recv(vec![0; 4])).unwrap();
        assert!(wrong.completion_of(reply).await.unwrap().disconnected);

        let cut_off = device_on(server.udp_port());
        let mut silent = Client::connect(&cut_off, address).await.unwrap();
        silent.get("key").await.unwrap();
        inject(&cut_off, "cut=1000s");
        until(|| sessions(&store) == 1);
        assert_eq!(good.get("key").await.unwrap().unwrap(), b"value");
    });
}
