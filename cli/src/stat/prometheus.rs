//! Reports in Prometheus' text format.

use std::collections::BTreeMap;
use std::fmt;

use urxe_runtime::observe::stat::{Details, Report};

/// Each metric's samples, by their labels. A process's devices of one name are added up, since
/// Prometheus refuses a sample that comes twice.
#[derive(Default)]
pub struct Metrics(BTreeMap<String, BTreeMap<String, u64>>);

/// Formats a label, with the only three escapes that the format has.
fn label(name: &str, value: &str) -> String {
    format!("{name}=\"{}\"", value.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n"))
}

impl Metrics {
    pub fn of(reports: &[Report]) -> Self {
        let mut metrics = Self::default();
        for report in reports {
            let labels =
                [("device", &report.name), ("pid", &report.pid.to_string()), ("program", &report.program)];
            let device = labels.map(|(name, value)| label(name, value)).join(",");
            let mut add = |metric: &str, labels: &[(&str, &str)], value: u64| {
                let labels =
                    labels.iter().fold(device.clone(), |all, (name, value)| all + "," + &label(name, value));
                *metrics.0.entry(format!("urxe_{metric}")).or_default().entry(labels).or_default() += value;
            };
            add("up", &[], report.details.is_some().into());
            report.details.iter().for_each(|details| samples(details, &mut add));
        }
        metrics
    }
}

fn samples(
    Details { snapshot, link_up, faults, .. }: &Details,
    mut add: impl FnMut(&str, &[(&str, &str)], u64),
) {
    add("link_up", &[], (*link_up).into());
    snapshot.counters.iter().for_each(|(name, &count)| add(&format!("{name}_total"), &[], count));
    let work = &snapshot.work;
    add("sent_bytes_total", &[], work.sent_bytes);
    add("rcvd_bytes_total", &[], work.rcvd_bytes);
    add("flushes_total", &[], work.flushes);
    for (kind, done) in &work.operations {
        add("operations_total", &[("kind", kind)], done.count);
        add("operation_bytes_total", &[("kind", kind)], done.bytes);
    }
    work.error_completions
        .iter()
        .for_each(|(status, &count)| add("error_completions_total", &[("status", status)], count));
    for (kind, count) in faults.iter().flat_map(|faults| faults.injected.named()) {
        add("faults_total", &[("kind", kind)], count);
    }
    snapshot.qps.iter().for_each(|qp| add("qps", &[("type", &qp.kind), ("state", &qp.state)], 1));
    add("stalled_qps", &[], snapshot.qps.iter().filter(|qp| !qp.stalls.is_empty()).count() as u64);
    add("cqs", &[], snapshot.cqs.len() as u64);
    add("cq_entries", &[], snapshot.cqs.iter().map(|cq| u64::from(cq.slots.used)).sum());
    add("cq_waiting", &[], snapshot.cqs.iter().flat_map(|cq| &cq.waiting).map(|queue| queue.count).sum());
    add("srqs", &[], snapshot.srqs.len() as u64);
}

impl fmt::Display for Metrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (name, samples) in &self.0 {
            writeln!(f, "# TYPE {name} {}", if name.ends_with("_total") { "counter" } else { "gauge" })?;
            samples.iter().try_for_each(|(labels, value)| writeln!(f, "{name}{{{labels}}} {value}"))?;
        }
        Ok(())
    }
}
