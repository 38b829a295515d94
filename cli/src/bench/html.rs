//! A report as one page that needs no script and no other file.

use super::case::Subject;
use super::report::{Measurement, Report};
use super::row::{KIB, Operation, Row, size_name};
use super::table::{self, HOLDS, MISSED, Table, figure};

const WIDTH: f64 = 440.0;

pub fn page(report: &Report) -> String {
    let details =
        each(report.details(), |(label, text)| format!("<dt>{label}</dt><dd>{}</dd>", escape(&text)));
    let remarks = each(table::remarks(report), |remark| format!("<li>{}</li>", escape(&remark)));
    let plots =
        [Operation::Write, Operation::Read, Operation::Send].map(|operation| sweep(report, operation));
    format!(
        "<!doctype html><html lang=en><meta charset=utf-8><meta name=viewport content='width=device-width'>\
         <title>urxe bench</title><style>{}</style><h1>urxe bench</h1><dl>{details}</dl><ul>{remarks}</ul>\n\
         <div class=plots>{}</div>\n<div class=plots>{}</div>\n{}</html>\n",
        include_str!("report.css"),
        each(plots.into_iter().flatten(), |plot| plot),
        each(report.results.chunk_by(|a, b| a.case.row == b.case.row), |results| bars(report, results)),
        each(table::tables(report), |table| html_table(&table)),
    )
}

fn html_table(table: &Table) -> String {
    let cell = |tag: &str, column: usize, text: &str| {
        let class = match text {
            HOLDS => "holds",
            MISSED => "missed",
            _ if column < table.labels => "label",
            _ => "figure",
        };
        format!("<{tag} class={class}>{}</{tag}>", escape(text))
    };
    let headings = each(table.headings.iter().enumerate(), |(column, text)| cell("th", column, text));
    let lines = each(&table.lines, |line| {
        format!("<tr>{}</tr>\n", each(line.iter().enumerate(), |(column, text)| cell("td", column, text)))
    });
    format!("<h2>{}</h2><table><tr>{headings}</tr>\n{lines}</table>\n", table.title)
}

/// The results of one row, and the others that it is compared with.
fn bars(report: &Report, results: &[Measurement]) -> String {
    const LEFT: f64 = 120.0;
    const LONGEST: f64 = 190.0;
    let row = results[0].case.row;
    let ratios = || report.ratios.iter().filter(|ratio| ratio.row == row);
    let is_shown =
        |result: &&Measurement| result.case.row == row || ratios().any(|ratio| ratio.against == result.case);
    let mut shown: Vec<_> = report
        .results
        .iter()
        .filter(is_shown)
        .filter_map(|result| Some((result.case, result.median?)))
        .collect();
    shown.sort_by_key(|(case, _)| (case.row != row, case.on));
    if shown.len() < 2 || ratios().next().is_none() {
        return String::new();
    }

    let lengths: Vec<_> = shown
        .iter()
        .map(|(case, median)| median.latency_us().unwrap_or(median.gigabytes_per_s(case.row.size())))
        .collect();
    let scale = LONGEST / lengths.iter().copied().fold(0.0, f64::max);
    let bars = each(shown.iter().zip(&lengths).enumerate(), |(index, (&(case, median), length))| {
        let (y, length, on) = (22 * index, length * scale, case.on);
        let label =
            if on == Subject::Urxe && case.row != row { case.row.to_string() } else { on.to_string() };
        format!(
            "<g transform='translate({LEFT} {y})'><text x=-8 y=13 text-anchor=end>{label}</text>\
             <rect class={on} width={length:.1} height=17 /><text x={:.1} y=13>{}</text></g>",
            length + 6.0,
            table::headline(case.row, median),
        )
    });
    let hint =
        if results[0].case.row.is_latency() { "median, shorter is better" } else { "longer is better" };
    plot(&row.to_string(), hint, 22 * shown.len(), &bars)
}

/// Bandwidth by message size, on logarithmic axes.
fn sweep(report: &Report, operation: Operation) -> Option<String> {
    const LEFT: f64 = 56.0;
    const BOTTOM: f64 = 210.0;
    let points_of = |subject| -> Vec<(u32, f64)> {
        let results = report.results.iter().filter(|result| result.case.on == subject);
        let point = |result: &Measurement| match result.case.row {
            Row::Bandwidth(traffic) if traffic.is_plain() && traffic.operation == operation => {
                Some((traffic.size, 8.0 * result.median?.gigabytes_per_s(traffic.size)))
            }
            _ => None,
        };
        results.filter_map(point).collect()
    };
    let subjects = [Subject::Urxe, Subject::Sockets, Subject::Kernel, Subject::Ucx];
    let series: Vec<_> =
        subjects.map(|on| (on, points_of(on))).into_iter().filter(|(_, points)| points.len() > 2).collect();
    let powers = || series.iter().flat_map(|(_, points)| points).map(|(_, gigabits)| gigabits.log10());
    let (low, high) = (powers().reduce(f64::min)?.floor(), powers().reduce(f64::max)?.floor() + 1.0);
    let x = |size: u32| LEFT + (f64::from(size).log2() - 1.0) / 22.0 * (WIDTH - LEFT - 20.0);
    let y = |power: f64| BOTTOM - (power - low) / (high - low) * (BOTTOM - 30.0);

    let grid = each(low as i32..=high as i32, |power| {
        let (y, value) = (y(power.into()), 1.0 / 10f64.powi(-power));
        let label = if power < 0 {
            format!("{value:.*}", power.unsigned_abs() as usize)
        } else {
            format!("{value:.0}")
        };
        format!(
            "<path class=grid d='M{LEFT} {y:.1}H{WIDTH}'/><text x=50 y={:.1} text-anchor=end>{label}</text>",
            y + 4.0
        )
    });
    let sizes = each([2, 64, KIB, 64 * KIB, 1024 * KIB, 8192 * KIB], |size| {
        format!("<text x={:.1} y={} text-anchor=middle>{}</text>", x(size), BOTTOM + 18.0, size_name(size))
    });
    let lines = each(series.iter().enumerate(), |(index, (on, points))| {
        let path = each(points, |&(size, gigabits)| format!("{:.1},{:.1} ", x(size), y(gigabits.log10())));
        let dots = each(points, |&(size, gigabits)| {
            let (x, y, title) = (x(size), y(gigabits.log10()), figure(gigabits));
            format!("<circle cx={x:.1} cy={y:.1} r=3><title>{title} Gb/s</title></circle>")
        });
        let legend = LEFT + 85.0 * index as f64;
        format!(
            "<g class={on}><polyline points='{path}'/>{dots}<rect x={legend} y=4 width=11 height=11 /></g>\
             <text x={} y=14>{on}</text>",
            legend + 16.0
        )
    });
    Some(plot(
        &format!("{}-bw", operation.name()),
        "Gb/s by bytes in a message",
        235,
        &(grid + &sizes + &lines),
    ))
}

fn plot(title: &str, hint: &str, height: usize, body: &str) -> String {
    format!(
        "<figure><figcaption>{title} <small>{hint}</small></figcaption>\
         <svg role=img aria-label='{title}' viewBox='0 0 {WIDTH} {height}'>{body}</svg></figure>\n"
    )
}

fn each<T>(items: impl IntoIterator<Item = T>, render: impl FnMut(T) -> String) -> String {
    items.into_iter().map(render).collect()
}

/// For the text between tags.
fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_from_programs_and_peers_stays_text() {
        let machine =
            serde_json::json!({"cpu": "<b>", "cores": 2, "linux": "", "netdev": "", "mtu": 0, "urxe": ""});
        let result = serde_json::json!({"row": "stream", "on": "tcp", "message_bytes": 1, "rounds": [], "error": "<b>&"});
        let report = serde_json::json!({
            "machine": machine, "peer": machine, "seconds": 1, "notes": ["<b>"], "results": [result], "ratios": [],
        });
        let page = page(&serde_json::from_value(report).unwrap());
        assert!(page.contains("stream on tcp: &lt;b&gt;&amp;") && !page.contains("<b>"), "{page}");
    }
}
