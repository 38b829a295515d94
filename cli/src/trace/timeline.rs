//! `urxe run --trace`: the histories of a run's processes in the Trace Event Format, which Perfetto opens.

use std::collections::HashMap;
use std::io::{self, Write};
use std::path::Path;

use rxe_core::history::{Event, What};
use serde_json::{Value, json};
use urxe::verbs::Qpn;
use urxe_runtime::observe::journal::{self, Label, Subject};
use urxe_runtime::observe::recorder::{Entry, Fate, History, Recording, wr_id_text};

use super::symbols::Symbols;

/// The first thread id for tracks. Each QP and CQ is shown as a thread, whose id must be unique in the file
/// and differ from every process id. Linux's ids end at 2^22.
const FIRST_TRACK: u64 = 1 << 23;

struct Timeline<W> {
    out: W,
    separator: &'static str,
    next_track: u64,
    symbols: Symbols,
}

/// Writes the histories in the journal `directory`, whose other records are `records`. Returns how many
/// events had been overwritten in the rings.
pub fn write(out: impl Write, directory: &Path, records: &[journal::Entry]) -> io::Result<u64> {
    let mut timeline = Timeline { out, separator: "", next_track: FIRST_TRACK, symbols: Symbols::default() };
    let mut forgotten = 0;
    timeline.out.write_all(br#"{"displayTimeUnit":"ns","traceEvents":["#)?;
    for history in journal::histories(directory)? {
        let history = history?;
        let (label, mut recording) = (&history.label, history.recording());
        // Match the command too, since a process keeps its id across `exec`.
        for record in
            records.iter().filter(|it| (it.label.pid, &it.label.command) == (label.pid, &label.command))
        {
            if let Subject::Modules(modules) = &record.label.subject {
                recording.modules.extend_from_slice(modules);
            }
        }
        forgotten += recording.forgotten;
        timeline.process(label, &recording)?;
    }
    timeline.out.write_all(b"\n]}\n")?;
    timeline.out.flush().map(|()| forgotten)
}

fn micros(entry: &Entry) -> f64 {
    entry.time as f64 / 1e3
}

impl<W: Write> Timeline<W> {
    fn add(&mut self, event: Value) -> io::Result<()> {
        write!(self.out, "{}\n{event}", std::mem::replace(&mut self.separator, ","))
    }

    fn process(
        &mut self,
        Label { pid, program, command, .. }: &Label,
        recording: &Recording,
    ) -> io::Result<()> {
        self.add(json!({ "ph": "M", "pid": pid, "name": "process_name", "args": { "name": program } }))?;
        self.add(json!({ "ph": "M", "pid": pid, "name": "process_labels", "args": { "labels": command.join(" ") } }))?;
        self.events(*pid, recording)?;
        self.requests(*pid, &History::new(&recording.entries))
    }

    /// Writes an instant event for each entry.
    fn events(&mut self, pid: u32, recording: &Recording) -> io::Result<()> {
        let (mut tracks, mut places) = (HashMap::new(), HashMap::new());
        for entry in &recording.entries {
            let Event { qpn, wr_id, what } = entry.event;
            let track = *tracks.entry((qpn, what.cq())).or_insert(self.next_track);
            if track == self.next_track {
                self.next_track += 1;
                let name = match what.cq() {
                    Some(cq) => cq.to_string(),
                    None if qpn == Qpn::default() => "SRQs and port".into(),
                    None => format!("QP {qpn}"),
                };
                self.add(json!({ "ph": "M", "pid": pid, "tid": track, "name": "thread_name", "args": { "name": name } }))?;
            }
            let mut args = json!({});
            if what.has_wr_id() {
                // Write it as text, since a viewer's numbers have only 53 bits.
                args["wr_id"] = wr_id_text(wr_id).into();
            }
            let resolve = || self.symbols.place(&recording.modules, &entry.callers);
            if let Some(place) = places.entry(entry.callers).or_insert_with(resolve) {
                args["in"] = place.clone().into();
            }
            let (category, name) =
                (if what.packets().is_some() { "packet" } else { "event" }, what.to_string());
            self.add(json!({
                "ph": "i", "s": "t", "pid": pid, "tid": track, "ts": micros(entry), "cat": category, "name": name, "args": args,
            }))?;
        }
        Ok(())
    }

    /// Writes a slice for each request, from its post to its end, or to the end of the history if it is
    /// unfinished.
    fn requests(&mut self, pid: u32, history: &History<'_>) -> io::Result<()> {
        for request in &history.requests {
            let Some(post) = history.post_of(request) else { continue };
            let Some(operation) = post.event.what.operation() else { continue };
            let end = &history.entries
                [if request.fate.is_open() { history.entries.len() - 1 } else { request.last() }];
            let owner =
                if request.qpn == Qpn::default() { "SRQ".into() } else { format!("QP {}", request.qpn) };
            let mut args = json!({ "wr_id": wr_id_text(request.wr_id), "fate": fate_name(request.fate) });
            if request.status != 0 {
                args["status"] = What::status_name(request.status).into();
            }
            let (name, id) = (format!("{owner} {operation}"), format!("{:#x}", self.next_track));
            self.next_track += 1;
            for (phase, entry, args) in [("b", post, args), ("e", end, json!({}))] {
                self.add(json!({
                    "ph": phase, "pid": pid, "tid": pid, "ts": micros(entry), "cat": "request", "name": name,
                    "id2": { "local": id }, "args": args,
                }))?;
            }
        }
        Ok(())
    }
}

fn fate_name(fate: Fate) -> &'static str {
    match fate {
        Fate::Refused => "refused",
        Fate::Pending => "unfinished",
        Fate::Retired => "unsignaled",
        Fate::Discarded | Fate::Withdrawn => "discarded",
        Fate::AwaitsRoom | Fate::InCq => "not polled",
        Fate::Lost => "lost",
        Fate::Polled => "polled",
    }
}
