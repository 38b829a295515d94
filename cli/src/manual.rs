//! `urxe manual` and `urxe completions`, both made from the definition of the command line.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Context;
use clap::{Arg, Command, CommandFactory};

use crate::Cli;

#[derive(clap::Args)]
pub struct Args {
    /// Where to write them, such as ~/.local/share/man/man1
    #[arg(value_hint = clap::ValueHint::DirPath)]
    directory: PathBuf,
}

#[derive(clap::Args)]
pub struct CompletionsArgs {
    /// The shell that is to read it
    #[arg(ignore_case = true)]
    shell: clap_complete::Shell,
}

pub fn main(Args { directory }: Args) -> anyhow::Result<ExitCode> {
    let mut command = Cli::command().disable_help_subcommand(true);
    command.build();
    fs::create_dir_all(&directory)
        .and_then(|()| write_pages(command, &directory))
        .with_context(|| format!("cannot write the man pages into {directory:?}"))?;
    Ok(ExitCode::SUCCESS)
}

fn write_pages(command: Command, directory: &Path) -> io::Result<()> {
    for subcommand in command.get_subcommands().filter(|subcommand| !subcommand.is_hide_set()) {
        write_pages(subcommand.clone(), directory)?;
    }
    let page = clap_mangen::Man::new(command.mut_args(keep_lines_apart));
    page.source(concat!("urxe ", env!("CARGO_PKG_VERSION"))).generate_to(directory).map(drop)
}

/// `man` runs lines together unless each is a paragraph.
fn keep_lines_apart(argument: Arg) -> Arg {
    let Some(help) = argument.get_long_help().map(ToString::to_string) else { return argument };
    argument.long_help(help.lines().filter(|line| !line.is_empty()).collect::<Vec<_>>().join("\n\n"))
}

pub fn completions(args: CompletionsArgs) -> anyhow::Result<ExitCode> {
    // The generator panics if it cannot write, as to a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut Cli::command(), "urxe", &mut script);
    io::stdout().write_all(&script)?;
    Ok(ExitCode::SUCCESS)
}
