//! `urxe top`: what `urxe stat` shows, live and with rates.

use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::ensure;
use crossterm::event::{self, Event, KeyCode, KeyEvent, KeyModifiers};
use crossterm::style::{PrintStyledContent, Stylize};
use crossterm::terminal::{self, Clear, ClearType};
use crossterm::{cursor, execute, queue};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use crate::stat::{Line, Rates, Selection, View};

/// How often to check for a signal, which does not interrupt the wait for a key.
const LOOK_FOR_SIGNALS: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub struct Args {
    /// Seconds between two looks
    #[arg(long, short, value_name = "SECONDS", default_value = "1", value_parser = interval)]
    interval: Duration,

    #[command(flatten)]
    selection: Selection,
}

fn interval(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.trim().parse().ok().filter(|seconds| (0.1..=3600.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("give a number from 0.1 to 3600")
}

pub fn main(args: Args) -> anyhow::Result<ExitCode> {
    ensure!(io::stdout().is_terminal(), "top needs a terminal; for a pipe or a file use urxe stat");
    let is_told_to_end = Arc::<AtomicBool>::default();
    for signal in [SIGHUP, SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, is_told_to_end.clone())?;
    }
    let mut screen = Screen::open()?;
    let (mut all, mut before, mut then) = (args.selection.all, Vec::new(), Instant::now());
    loop {
        let now = Instant::now();
        let reports = args.selection.reports()?;
        let rates = Some(Rates { before: &before, interval: now - then });
        screen.draw(&View { all, is_brief: true, rates }.lines(&reports))?;
        let next = Instant::now() + args.interval;
        while let Some(left) = next.checked_duration_since(Instant::now()) {
            if is_told_to_end.load(Relaxed) {
                return Ok(ExitCode::FAILURE);
            }
            if !event::poll(left.min(LOOK_FOR_SIGNALS))? {
                continue;
            }
            if let Event::Key(KeyEvent { code, modifiers, .. }) = event::read()? {
                match code {
                    KeyCode::Char('q' | 'Q') | KeyCode::Esc => return Ok(ExitCode::SUCCESS),
                    KeyCode::Char('c') if modifiers == KeyModifiers::CONTROL => return Ok(ExitCode::SUCCESS),
                    KeyCode::Char('a' | 'A') => all = !all,
                    code => screen.scroll(code),
                }
            }
            screen.draw(&View { all, is_brief: true, rates }.lines(&reports))?;
        }
        (before, then) = (reports, now);
    }
}

/// Holds the terminal in raw mode on the alternate screen, and restores it when dropped.
struct Screen {
    /// The index of the first line shown.
    top: usize,
    /// How many lines fit on the screen.
    height: usize,
}

impl Screen {
    fn open() -> io::Result<Self> {
        terminal::enable_raw_mode()?;
        let screen = Self { top: 0, height: 0 };
        execute!(io::stdout(), terminal::EnterAlternateScreen, terminal::DisableLineWrap, cursor::Hide)?;
        Ok(screen)
    }

    fn scroll(&mut self, key: KeyCode) {
        self.top = match key {
            KeyCode::Up | KeyCode::Char('k') => self.top.saturating_sub(1),
            KeyCode::Down | KeyCode::Char('j') => self.top + 1,
            KeyCode::PageUp => self.top.saturating_sub(self.height),
            KeyCode::PageDown | KeyCode::Char(' ') => self.top + self.height,
            KeyCode::Home => 0,
            KeyCode::End => usize::MAX,
            _ => self.top,
        };
    }

    fn draw(&mut self, lines: &[Line]) -> io::Result<()> {
        let (columns, rows) = terminal::size()?;
        let clip = |text: &str| text.chars().take(columns.into()).collect::<String>();
        self.height = rows.saturating_sub(1).into();
        self.top = self.top.min(lines.len().saturating_sub(self.height));
        let shown = &lines[self.top..lines.len().min(self.top + self.height)];
        let mut frame = Vec::new();
        for row in 0..rows.saturating_sub(1) {
            queue!(frame, cursor::MoveTo(0, row), Clear(ClearType::CurrentLine))?;
            let Some(line) = shown.get(usize::from(row)) else { continue };
            let text = clip(&line.text());
            let styled = match line {
                Line::Title(_) => text.bold(),
                Line::Heading(_) => text.dim(),
                Line::Stall(_) => text.yellow(),
                Line::Plain(_) => text.stylize(),
            };
            queue!(frame, PrintStyledContent(styled))?;
        }
        let place = format!("lines {}-{} of {}", self.top + 1, self.top + shown.len(), lines.len());
        let help = clip(&format!(
            "{:1$}",
            format!(" q quit   a all queues   arrows scroll   {place}"),
            columns.into()
        ));
        queue!(frame, cursor::MoveTo(0, rows.saturating_sub(1)), PrintStyledContent(help.reverse()))?;
        io::stdout().write_all(&frame)?;
        io::stdout().flush()
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        // If these fail, the terminal has gone.
        let _ =
            execute!(io::stdout(), cursor::Show, terminal::EnableLineWrap, terminal::LeaveAlternateScreen);
        let _ = terminal::disable_raw_mode();
    }
}
