//! The urxe command. Each subcommand is a module with its `Args` and a `main`.

#![allow(clippy::print_stdout)]

mod demo;
mod doctor;
mod env;
mod fault;
mod launch;
mod library;
mod linkage;
mod manual;
mod options;
#[cfg(test)]
mod reference;
mod run;
mod runs;
mod shell;
mod stat;
mod streams;
mod top;
mod trace;
mod verdict;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// A RoCEv2 RDMA device in userspace, for unmodified libibverbs and librdmacm programs
#[derive(Parser)]
#[command(name = "urxe", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Show that the device works: two processes send, write and read, and check every byte
    Demo(demo::Args),
    /// Run a program and its children with the RDMA device rxe0
    Run(run::Args),
    /// Print the exports that give a whole shell or CI job the device: eval "$(urxe env)"
    Env(env::Args),
    /// Show your running programs' devices, QPs, CQs and SRQs, and what they wait for
    Stat(stat::Args),
    /// Show what stat does, live and with rates
    Top(top::Args),
    /// Show what has become of a running process's work requests: urxe trace PID --wr-id 7
    Trace(trace::Args),
    /// Replace the faults of a running process: urxe fault PID cut=1s
    Fault(fault::Args),
    /// Check this machine, and optionally a peer, and say what to change
    Doctor(doctor::Args),
    /// Measure urxe beside kernel rxe, TCP and UCX
    Bench(urxe_bench::Args),
    /// Print the completion script for a shell
    Completions(manual::CompletionsArgs),
    /// Write the man pages into a directory
    Manual(manual::Args),
}

fn main() -> ExitCode {
    let command = Cli::parse().command;
    urxe_net::Setting::name_as_options();
    // `run` and `env` leave logging to the device in the program's process.
    if !matches!(command, Command::Run(_) | Command::Env(_)) {
        urxe_runtime::observe::log::init();
    }
    let outcome = match command {
        Command::Demo(args) => demo::main(args),
        Command::Run(args) => run::main(args),
        Command::Env(args) => env::main(args),
        Command::Stat(args) => stat::main(args),
        Command::Top(args) => top::main(args),
        Command::Trace(args) => trace::main(args),
        Command::Fault(args) => fault::main(args),
        Command::Doctor(args) => doctor::main(args),
        Command::Bench(args) => urxe_bench::main(args, library::preload_list),
        Command::Completions(args) => manual::completions(args),
        Command::Manual(args) => manual::main(args),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("urxe: {error:#}");
        ExitCode::FAILURE
    })
}
