//! A misuse report with its call stacks and its story, which is the list of related history entries.

use rxe_core::Qpn;
use rxe_core::strict::Misuse;
use serde::{Deserialize, Serialize};

use super::{Callers, Entry, Module};

/// One line of a story.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Step {
    pub entry: Entry,
    /// How many entries are left out before it.
    pub skipped: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Finding {
    pub kind: Misuse,
    pub text: String,
    /// The return addresses of the call in which the misuse was detected.
    pub found_in: Vec<u64>,
    /// The return addresses of the call that posted the request which the report names.
    pub posted_in: Callers,
    pub story: Vec<Step>,
    pub modules: Vec<Module>,
}

/// Formats a `wr_id`. Large values are usually pointers or packed fields, so they are shown in hex.
pub fn wr_id_text(wr_id: u64) -> String {
    if wr_id > u32::MAX.into() { format!("{wr_id:#x}") } else { wr_id.to_string() }
}

impl Step {
    /// Keeps `most` entries at each end of `entries`, and notes how many were skipped between them.
    pub(super) fn ends_of(entries: &[&Entry], most: usize) -> Vec<Self> {
        let skipped = entries.len().saturating_sub(2 * most);
        let kept = entries.iter().enumerate().filter(|&(at, _)| at < most || at >= most + skipped);
        kept.map(|(at, &&entry)| Self { entry, skipped: if at == most + skipped { skipped } else { 0 } })
            .collect()
    }

    /// Returns a line for each step, with the time since the first. `place` describes callers, if it can.
    pub fn lines(story: &[Self], mut place: impl FnMut(&[u64]) -> Option<String>) -> Vec<String> {
        let start = story.first().map_or(0, |step| step.entry.time);
        let mut requests = story.iter().map(|step| step.entry.event).filter(|event| event.what.has_wr_id());
        let is_of_several =
            requests.next().is_some_and(|first| requests.any(|next| next.wr_id != first.wr_id));
        let mut lines = Vec::new();
        for Self { entry: Entry { time, event, callers }, skipped } in story {
            lines.extend((*skipped > 0).then(|| format!("{:15}... {skipped} more", "")));
            let millis = time.saturating_sub(start) as f64 / 1e6;
            let wr_id = match is_of_several && event.what.has_wr_id() {
                true => format!("wr_id {}: ", wr_id_text(event.wr_id)),
                false => String::new(),
            };
            lines.push(format!("{millis:10.3} ms  {wr_id}{}", event.what));
            lines.extend(place(callers).map(|place| format!("{:17}in {place}", "")));
        }
        lines
    }
}

impl Finding {
    /// Returns the lines that follow the report's text: the call site, and then the story.
    pub fn details(&self, mut place: impl FnMut(&[u64]) -> Option<String>) -> Vec<String> {
        let found = place(&self.found_in).map(|place| format!("  found in {place}"));
        found.into_iter().chain(Step::lines(&self.story, place)).collect()
    }
}

/// Returns the first QP that a report's text names as `QP 0x3a41c7`, and the request if `wr_id 77` follows.
pub(super) fn subject_of(text: &str) -> Option<(Qpn, Option<u64>)> {
    fn word(text: &str) -> (&str, &str) {
        text.split_at(text.find(|c: char| !c.is_ascii_alphanumeric()).unwrap_or(text.len()))
    }
    let (qpn, rest) = word(text.split_once("QP 0x")?.1);
    let wr_id = rest.strip_prefix(" wr_id ").and_then(|rest| word(rest).0.parse().ok());
    Some((Qpn::new(u32::from_str_radix(qpn, 16).ok()?), wr_id))
}

#[test]
fn the_subject_of_a_report_is_read_from_its_text() {
    let qpn = Qpn::new(0x3a41c7);
    assert_eq!(subject_of(&format!("QP {qpn} wr_id {}: so", u64::MAX)), Some((qpn, Some(u64::MAX))));
    assert_eq!(subject_of(&format!("retry_cnt of QP {qpn} is 8")), Some((qpn, None)));
    assert_eq!(subject_of("the region at 0x1000"), None);
}
