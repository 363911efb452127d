//! `rucx top`: a live view of ranks, rates and queues.

mod rates;
mod view;

use std::io::{self, IsTerminal};
use std::process::ExitCode;
use std::time::Instant;

use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyEvent, KeyModifiers};
use ratatui::widgets::TableState;
use rucx_ucs::{Error, Result};

use crate::output;
use crate::snapshot::{Depth, Evidence, Interval, Reach, Source};
use rates::Rates;

/// Watch ranks, rates, waiting, queues and who talks to whom
///
/// The arrow keys choose a process and q quits. Without a terminal it prints one screen and ends.
#[derive(clap::Args)]
pub struct Args {
    /// The time between updates, such as 5s or 200ms
    #[arg(short, long, default_value = "1s", value_name = "TIME")]
    interval: Interval,
    /// Print one screen as text, and end
    #[arg(long)]
    once: bool,
    #[command(flatten)]
    reach: Reach,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let mut source = args.reach.open()?;
    if args.once || !io::stdout().is_terminal() {
        let before = source.take(Depth::Counters)?;
        std::thread::sleep(args.interval.0);
        let now = source.take(Depth::Counters)?;
        output::print(view::as_text(&Rates::between(&before, &now, source.scope())))?;
    } else {
        let watched = ratatui::try_init()
            .map_err(terminal_error)
            .and_then(|mut terminal| watch(&mut terminal, source, args.interval));
        ratatui::restore();
        watched?;
    }
    Ok(ExitCode::SUCCESS)
}

fn watch(terminal: &mut DefaultTerminal, mut source: Source, interval: Interval) -> Result<()> {
    let (mut before, mut cursor) = (Evidence::default(), TableState::new());
    loop {
        let now = source.take(Depth::Counters)?;
        let (rates, next) = (Rates::between(&before, &now, source.scope()), Instant::now() + interval.0);
        before = now;
        while let Some(left) = next.checked_duration_since(Instant::now()) {
            terminal.draw(|frame| view::draw(frame, &rates, &mut cursor)).map_err(terminal_error)?;
            if event::poll(left).map_err(terminal_error)?
                && let Event::Key(KeyEvent { code, modifiers, .. }) = event::read().map_err(terminal_error)?
            {
                match code {
                    KeyCode::Char('c') if modifiers == KeyModifiers::CONTROL => return Ok(()),
                    KeyCode::Char('q') | KeyCode::Esc => return Ok(()),
                    KeyCode::Char('j') | KeyCode::Down => cursor.select_next(),
                    KeyCode::Char('k') | KeyCode::Up => cursor.select_previous(),
                    KeyCode::Home => cursor.select(None),
                    _ => {}
                }
            }
        }
    }
}

fn terminal_error(error: io::Error) -> Error {
    Error::os("use the terminal", error)
}
