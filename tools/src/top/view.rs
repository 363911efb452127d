//! Draws [`Rates`].

use ratatui::backend::TestBackend;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Constraint, Layout};
use ratatui::style::{Color, Style};
use ratatui::text::Text;
use ratatui::widgets::{Block, Borders, Row, Table, TableState};
use ratatui::{Frame, Terminal};
use rucx_ucs::tree::plain;

use super::rates::{Flow, Process, Rates};
use crate::doctor::Condition;
use crate::snapshot::words;

/// A table's title and its header.
const HEADING: u16 = 2;
const TEXT_WIDTH: u16 = 150;
const MOST_MISSING: usize = 8;
const MOST_ROWS: usize = 4096;

/// A name, a width, and whether it holds a number.
type Column = (&'static str, Constraint, bool);

const PROCESSES: [Column; 12] = [
    ("RANK", Length(5), true),
    ("HOST", Length(12), false),
    ("PID", Length(7), true),
    ("STATE", Length(13), false),
    ("CPU", Length(5), true),
    ("WAIT", Length(5), true),
    ("MSG/S", Length(9), true),
    ("SENT/S", Length(10), true),
    ("POSTED", Length(6), true),
    ("UNEXP", Length(6), true),
    ("PEND", Length(5), true),
    ("COMMAND", Fill(1), false),
];

const FLOWS: [Column; 6] = [
    ("FROM", Fill(1), false),
    ("TO", Fill(1), false),
    ("MSG/S", Length(9), true),
    ("SENT/S", Length(10), true),
    ("IN ALL", Length(10), true),
    ("LANES", Fill(1), false),
];

pub fn draw(frame: &mut Frame, rates: &Rates, cursor: &mut TableState) {
    let needed = height(rates.processes.len()) + 1;
    let [missing, rest] = Layout::vertical([Length(missing_height(rates)), Fill(1)]).areas(frame.area());
    frame.render_widget(
        Text::from_iter(rates.missing.iter().map(|line| plain(line))).style(Color::Red),
        missing,
    );
    let room = rest.height;
    let upper = needed.min(room.saturating_sub(height(rates.flows.len())).max(room / 2));
    let [upper, lower] = Layout::vertical([Length(upper), Fill(1)]).areas(rest);

    let title = format!("Processes {}: {} ", rates.scope, rates.processes.len());
    let rows = rates
        .processes
        .iter()
        .map(|process| row(&PROCESSES, process_cells(process)).style(state(process.condition).1));
    frame.render_stateful_widget(
        table(title, &PROCESSES, rows).row_highlight_style(Style::new().reversed()),
        upper,
        cursor,
    );

    let chosen =
        cursor.selected().and_then(|index| rates.processes.get(index)).map(|process| &process.identity);
    let title = chosen
        .map_or("Who talks to whom ".into(), |process| format!("Traffic of {process} (Home shows all) "));
    let flows = rates
        .flows
        .iter()
        .filter(|flow| chosen.is_none_or(|chosen| [&flow.from, &flow.to].contains(&chosen)));
    let rows = flows.take(lower.height.into()).map(|flow| row(&FLOWS, flow_cells(flow)));
    frame.render_widget(table(title, &FLOWS, rows), lower);
}

/// The screen, as tall as it needs to be.
pub fn as_text(rates: &Rates) -> String {
    let screen = TestBackend::new(
        TEXT_WIDTH,
        missing_height(rates) + height(rates.processes.len()) + 1 + height(rates.flows.len()),
    );
    let Ok(mut terminal) = Terminal::new(screen);
    let Ok(frame) = terminal.draw(|frame| draw(frame, rates, &mut TableState::new()));
    let lines = frame.buffer.content.chunks(TEXT_WIDTH.into());
    lines
        .map(|cells| cells.iter().map(|cell| cell.symbol()).collect::<String>().trim_end().to_owned() + "\n")
        .collect()
}

fn missing_height(rates: &Rates) -> u16 {
    rates.missing.len().min(MOST_MISSING) as u16
}

fn height(rows: usize) -> u16 {
    HEADING + rows.min(MOST_ROWS) as u16
}

fn table<'a, const N: usize>(
    title: String,
    columns: &[Column; N],
    rows: impl Iterator<Item = Row<'a>>,
) -> Table<'a> {
    Table::new(rows, columns.map(|(_, width, _)| width))
        .header(row(columns, columns.map(|(name, ..)| name.into())).style(Style::new().bold()))
        .block(Block::new().borders(Borders::TOP).title(title))
}

fn row<const N: usize>(columns: &[Column; N], cells: [String; N]) -> Row<'static> {
    Row::new(cells.iter().zip(columns).map(|(cell, (.., is_number))| {
        let text = Text::from(plain(cell));
        if *is_number { text.right_aligned() } else { text }
    }))
}

fn state(condition: Condition) -> (&'static str, Color) {
    match condition {
        Condition::Communicating => ("communicating", Color::Green),
        Condition::Computing => ("computing", Color::Reset),
        Condition::Waiting => ("waiting", Color::Yellow),
        Condition::Idle(_) => ("idle", Color::Reset),
        Condition::Stopped => ("stopped", Color::Red),
        Condition::Unresponsive => ("no answer", Color::Red),
        Condition::Ended | Condition::Unknown => ("", Color::Reset),
    }
}

fn process_cells(process: &Process) -> [String; 12] {
    let [posted, unexpected, pending] = process.queues.map(|length| length.to_string());
    [
        process.identity.rank.map_or("-".into(), |rank| rank.0.to_string()),
        process.identity.host.clone(),
        process.identity.pid.0.to_string(),
        state(process.condition).0.into(),
        format!("{:.0}%", process.cpu * 100.0),
        format!("{:.0}%", process.waiting * 100.0),
        process.per_second.messages.to_string(),
        words::bytes(process.per_second.bytes),
        posted,
        unexpected,
        pending,
        process.command.clone(),
    ]
}

fn flow_cells(flow: &Flow) -> [String; 6] {
    [
        flow.from.to_string(),
        flow.to.to_string(),
        flow.per_second.messages.to_string(),
        words::bytes(flow.per_second.bytes),
        words::bytes(flow.total.bytes),
        flow.lanes.clone(),
    ]
}

#[cfg(test)]
mod tests {
    use rucx_ucs::cost::Seconds;
    use rucx_ucs::identity::{Identity, Pid, Rank};
    use rucx_ucs::tree::snapshot::{Endpoint, Snapshot, Traffic, Worker};

    use super::*;
    use crate::snapshot::{Evidence, Record};

    fn rates() -> Rates {
        let rank = |rank| Identity { host: "node".into(), pid: Pid(70 + rank), rank: Some(Rank(rank)) };
        let [before, now] = [(0.0, 100), (2.0, 500)].map(|(time, messages)| {
            let (mut endpoint, mut worker) = (Endpoint::default(), Worker::default());
            (endpoint.peer, endpoint.lanes) = (Some(rank(1)), vec!["shm/memory".into()]);
            endpoint.sent.insert("copy".into(), Traffic { messages, bytes: messages << 10 });
            (worker.activity, worker.unexpected.count, worker.endpoints) = (messages, 50, vec![endpoint]);
            worker.waiting.total = Seconds(time / 4.0);
            let mut snapshot = Snapshot::new(rank(0), Seconds(time));
            (snapshot.command, snapshot.workers) = (vec!["app\u{1b}[2J".into()], vec![worker]);
            Evidence { records: vec![Record::Answered(Box::new(snapshot))], gaps: Vec::new() }
        });
        Rates::between(&before, &now, "here".into())
    }

    #[test]
    fn shows_rates_queues_and_flows() {
        let text = as_text(&rates());
        let lines: Vec<_> =
            text.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
        assert_eq!(lines[2], "0 node 70 communicating 0% 25% 200 200 KiB 0 50 0 app\\u{1b}[2J");
        assert_eq!(lines[6], "rank 0 (node:70) rank 1 (node:71) 200 200 KiB 500 KiB shm/memory");
    }

    #[test]
    fn a_cursor_past_the_end_chooses_the_last_process() {
        let Ok(mut terminal) = Terminal::new(TestBackend::new(60, 8));
        let Ok(_) = terminal.draw(|frame| draw(frame, &rates(), &mut TableState::new().with_selected(9)));
        assert!(terminal.backend().to_string().contains("Traffic of rank 0 (node:70)"));
    }
}
