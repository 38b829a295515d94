//! `urxe run --runs`: tries seeds until one fails.

use std::env;
use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::process::ExitCode;

use crate::shell;
use crate::verdict::{self, Outcome};

pub fn count(text: &str) -> Result<u64, &'static str> {
    text.trim().parse().ok().filter(|&count| count > 0).ok_or("give a number from 1 up, such as 5")
}

/// Calls `run` with up to `count` consecutive seeds. The last `program_words` arguments on the command line
/// belong to the program.
pub fn repeat(
    count: u64,
    first_seed: u64,
    program_words: usize,
    mut run: impl FnMut(u64) -> anyhow::Result<Outcome>,
) -> anyhow::Result<ExitCode> {
    // Ignore a closed stderr, which must not change the exit status.
    let tell = |parts: &[&[u8]]| _ = io::stderr().write_all(&parts.concat());
    for number in 1..=count {
        let seed = first_seed.wrapping_add(number - 1);
        let outcome = run(seed)?;
        if verdict::is_told_to_end() {
            tell(&[format!("urxe: interrupted in run {number} of {count}\n").as_bytes()]);
            return Ok(if let Outcome::Passed = outcome { ExitCode::FAILURE } else { outcome.exit() });
        }
        match outcome {
            Outcome::Passed => {}
            Outcome::NotStarted(code) => return Ok(code),
            _ => {
                let command = for_one_seed(env::args_os().collect(), program_words, seed);
                tell(&[
                    format!("urxe: run {number} of {count} failed; repeat it with\n  ").as_bytes(),
                    &command,
                    b"\n",
                ]);
                return Ok(outcome.exit());
            }
        }
    }
    tell(&[format!("urxe: all {count} runs passed, with the seeds from {first_seed} on\n").as_bytes()]);
    Ok(ExitCode::SUCCESS)
}

/// Returns the command line `words` with `seed` in place of its `--runs` and `--seed`.
fn for_one_seed(mut words: Vec<OsString>, program_words: usize, seed: u64) -> Vec<u8> {
    let program = words.split_off(words.len().saturating_sub(program_words));
    let mut words = words.into_iter();
    let mut kept: Vec<_> = words.by_ref().take(2).chain(["--seed".into(), seed.to_string().into()]).collect();
    while let Some(word) = words.next() {
        match word.as_bytes() {
            b"--runs" | b"--seed" => drop(words.next()),
            text if text.starts_with(b"--runs=") || text.starts_with(b"--seed=") => {}
            _ => kept.push(word),
        }
    }
    kept.iter().chain(&program).map(|word| shell::word(word.as_bytes())).collect::<Vec<_>>().join(&b' ')
}

#[test]
fn the_programs_own_words_are_kept_and_quoted() {
    let words = ["urxe", "run", "--runs=5", "--seed", "1", "--worst-case", "--", "t", "--seed", "$a 'b'"];
    let line = for_one_seed(words.map(OsString::from).into(), 3, 4);
    assert_eq!(line, br"urxe run --seed 4 --worst-case -- t --seed '$a '\''b'\'''");
}
