//! Makes `docs/options.md` from the definitions of the options and variables, and tests that the page is current.

use std::collections::BTreeSet;
use std::path::Path;
use std::{env, fs};

use clap::{Arg, Command, CommandFactory};
use urxe_runtime::variables;

use crate::Cli;

const UPDATE: &str = "DOCS_UPDATE=1 cargo test -p urxe-cli reference";
/// The help heading of the options that several subcommands share. The page lists those once.
const DEVICE_OPTIONS: &str = "Device options";

const INTRODUCTION: &str = "\
# Options and variables

This page lists every command, option and variable. It is made from their definitions, as are `--help` and
[the man pages](install.md#man-pages-and-completions).
";

const ABOUT_DEVICE_OPTIONS: &str = "\
Each of these is also a variable, which is how it reaches the program's children, and a Rust program that calls
`Config::from_env`. An option overrides its variable. In a variable, a switch is `1` or `0` (or `true`, `yes`, `on` and
their opposites), a list has commas, and an empty value means the default. A variable that starts with `URXE_` and is
not on this page is named on standard error, with the nearest one that is.
";

fn page() -> String {
    let cli = cli();
    let mut sections = vec![INTRODUCTION.to_owned()];
    let summary = |command: &Command| {
        let name = command.get_name();
        vec![format!("[`urxe {name}`](#urxe-{name})"), markdown(&about(command))]
    };
    sections.push(table(&["Command", "Purpose"], cli.get_subcommands().map(summary)));

    sections.extend([format!("## {DEVICE_OPTIONS}\n"), ABOUT_DEVICE_OPTIONS.to_owned()]);
    let options = device_options(&cli);
    let row = |option: &&Arg| {
        let (help, variable) = help_and_variable(option);
        vec![syntax(option), format!("`{variable}`"), markdown(&help)]
    };
    sections.push(table(&["Option", "Variable", "Meaning"], options.iter().map(row)));
    sections.extend(options.into_iter().filter_map(values));

    sections.extend(cli.get_subcommands().flat_map(subcommand));

    sections.push("## Other variables\n\nThese are not settings of the device.\n".to_owned());
    let row = |&(name, meaning): &(&str, &str)| vec![format!("`URXE_{name}`"), meaning.to_owned()];
    sections.push(table(&["Variable", "Meaning"], variables::OTHERS.iter().map(row)));
    sections.join("\n")
}

fn cli() -> Command {
    let mut cli = Cli::command().disable_help_subcommand(true);
    cli.build();
    cli
}

fn about(command: &Command) -> String {
    command.get_about().expect("every command is described").to_string()
}

fn is_device_option(argument: &Arg) -> bool {
    argument.get_help_heading() == Some(DEVICE_OPTIONS)
}

fn device_options(cli: &Command) -> Vec<&Arg> {
    let run = cli.find_subcommand("run").expect("urxe run exists");
    run.get_arguments().filter(|argument| is_device_option(argument)).collect()
}

/// Returns the paragraphs about one subcommand.
fn subcommand(command: &Command) -> Vec<String> {
    let usage = command.clone().render_usage().to_string();
    let mut paragraphs = vec![
        format!("## urxe {}\n", command.get_name()),
        format!("```text\n{}\n```\n", usage.trim_start_matches("Usage: ")),
    ];
    let mut text = markdown(&about(command)) + ".";
    if command.get_arguments().any(is_device_option) {
        text += " It takes the [device options](#device-options).";
    }
    if let Some(note) = command.get_after_help() {
        text += &format!("\n{}", markdown(&note.to_string()));
    }
    paragraphs.push(text + "\n");

    let is_own = |it: &&Arg| !it.is_hide_set() && !is_device_option(it) && it.get_id() != "help";
    let arguments = Vec::from_iter(command.get_arguments().filter(is_own));
    if !arguments.is_empty() {
        let rows = arguments.iter().map(|argument| vec![syntax(argument), markdown(&meaning(argument))]);
        paragraphs.push(table(&["Argument", "Meaning"], rows));
    }
    paragraphs.extend(arguments.into_iter().filter_map(values));
    paragraphs
}

/// Returns the argument as it is typed, such as `-i, --interval <SECONDS>`.
fn syntax(argument: &Arg) -> String {
    let short = argument.get_short().map(|short| format!("-{short}, ")).unwrap_or_default();
    format!("`{short}{argument}`")
}

/// Returns the first paragraph of the help, with the default and the choices that `--help` would add.
fn meaning(argument: &Arg) -> String {
    let mut text = argument.get_help().expect("every argument is described").to_string().replace('\n', " ");
    if argument.get_action().takes_values() {
        for default in argument.get_default_values() {
            text += &format!(" [default: {}]", default.display());
        }
        let choices = argument.get_possible_values();
        if !choices.is_empty() {
            text += &format!(": {}", Vec::from_iter(choices.iter().map(|it| it.get_name())).join(", "));
        }
    }
    text
}

fn help_and_variable(option: &Arg) -> (String, String) {
    let text = meaning(option);
    let (help, variable) = text
        .strip_suffix(']')
        .and_then(|text| text.rsplit_once(" [env: "))
        .unwrap_or_else(|| panic!("the help of {option} must end with [env: URXE_...]"));
    (help.to_owned(), variable.to_owned())
}

/// Returns the rest of a long help, which has a line `VALUES: MEANING` for each kind of value.
fn values(argument: &Arg) -> Option<String> {
    let help = argument.get_long_help()?.to_string();
    let (_, rest) = help.split_once("\n\n")?;
    let item = |line: &str| match line.split_once(": ") {
        Some((values, meaning)) => format!("- `{}`: {}\n", values.replace(", ", "`, `"), markdown(meaning)),
        None => format!("- {}\n", markdown(line)),
    };
    let items = String::from_iter(rest.lines().filter(|line| !line.is_empty()).map(item));
    Some(format!("`--{}` takes:\n\n{items}", argument.get_long()?))
}

/// Marks as code the words of a help text that Markdown would misread or that name an option.
fn markdown(help: &str) -> String {
    let mark = |word: &str| {
        let bare = word.trim_end_matches([',', ';', '.', ']']);
        match bare.starts_with("--") || bare.contains(['=', '_', '$', '~', '<', '*']) {
            true => format!("`{bare}`{}", &word[bare.len()..]),
            false => word.to_owned(),
        }
    };
    // A shell command after a colon stays in one piece.
    match help.split_once(": ").filter(|(_, rest)| rest.starts_with("urxe ") || rest.starts_with("eval ")) {
        Some((text, command)) => format!("{}: `{command}`", markdown(text)),
        None => Vec::from_iter(help.split(' ').map(mark)).join(" "),
    }
}

fn table(headings: &[&str], rows: impl Iterator<Item = Vec<String>>) -> String {
    let line = |cells: Vec<String>| {
        format!("| {} |\n", Vec::from_iter(cells.iter().map(|cell| cell.replace('|', "\\|"))).join(" | "))
    };
    let head = format!("| {} |\n{}|\n", headings.join(" | "), "|---".repeat(headings.len()));
    head + &String::from_iter(rows.map(line))
}

#[test]
fn the_page_is_current() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs/options.md");
    let page = format!("<!-- Generated by cli/src/reference.rs. To update it: {UPDATE} -->\n\n{}", page());
    if env::var_os("DOCS_UPDATE").is_some() {
        fs::write(&path, &page).unwrap();
    }
    assert!(fs::read_to_string(&path).unwrap() == page, "docs/options.md is stale; to update it: {UPDATE}");
}

#[test]
fn every_setting_has_an_option() {
    let cli = cli();
    let named = BTreeSet::from_iter(device_options(&cli).into_iter().map(|it| help_and_variable(it).1));
    assert_eq!(named, BTreeSet::from_iter(variables::SETTINGS.iter().map(|name| format!("URXE_{name}"))));
}
