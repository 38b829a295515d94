//! A key-value server on tokio. Requests are sends, and the server moves the values by RDMA READ and WRITE.
//!
//! ```text
//! cargo run --example key_value --features tokio -- serve 127.0.0.1:7471
//! cargo run --example key_value --features tokio -- put 127.0.0.1:7471 colour green
//! cargo run --example key_value --features tokio -- get 127.0.0.1:7471 colour
//! ```
//!
//! With no arguments it does all three in one process. Between machines, set `URXE_NETDEV` at both ends.

#![allow(clippy::print_stdout)]

mod client;
mod message;
mod server;

use std::error::Error;

use client::Client;
use urxe::{Config, Context, Listener, Options};

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let arguments: Vec<&str> = arguments.iter().map(String::as_str).collect();
    tokio::runtime::Builder::new_multi_thread().enable_io().build()?.block_on(run(&arguments))
}

async fn run(arguments: &[&str]) -> Result<(), Box<dyn Error>> {
    let open = || Context::open(&Config::from_env()?);
    match *arguments {
        ["serve", address] => {
            let listener = Listener::bind(&open()?, address.parse()?, Options::default())?;
            println!("listening on {}", listener.local_address());
            server::serve(listener, Default::default()).await;
        }
        ["put", address, key, value] => {
            Client::connect(&open()?, address.parse()?).await?.put(key, value.as_bytes()).await?;
        }
        ["get", address, key] => {
            let value = Client::connect(&open()?, address.parse()?).await?.get(key).await?;
            println!("{}", String::from_utf8_lossy(&value.ok_or("there is no such key")?));
        }
        ["serve" | "put" | "get", ..] => {
            return Err("give serve ADDRESS, put ADDRESS KEY VALUE or get ADDRESS KEY".into());
        }
        _ => demonstrate().await?,
    }
    Ok(())
}

async fn demonstrate() -> Result<(), Box<dyn Error>> {
    let mut config = Config::default();
    config.udp_port = 0;
    let context = Context::open(&config)?;
    let listener = Listener::bind(&context, "127.0.0.1:0".parse()?, Options::default())?;
    let address = listener.local_address();
    tokio::spawn(server::serve(listener, Default::default()));

    Client::connect(&context, address).await?.put("colour", b"green").await?;
    let value = Client::connect(&context, address).await?.get("colour").await?;
    assert_eq!(value.as_deref(), Some(&b"green"[..]));
    println!("a second client got what the first had put");
    Ok(())
}
