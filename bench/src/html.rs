//! A report as one page that needs no script and no other file.

use anyhow::Result;
use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::plot::{self, Plot};
use super::report::Report;
use super::table::{self, HOLDS, MISSED, Table};

pub fn page(reports: &[Report]) -> Result<String> {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            meta charset="utf-8";
            meta name="viewport" content="width=device-width";
            title { "urxe bench" }
            style { (PreEscaped(include_str!("report.css"))) }
            h1 { "urxe bench" }
            (figures(&Vec::from_iter(plot::round_trips(reports)?)))
            @for part in reports.iter().flat_map(Report::parts) { (section(part)?) }
        }
    };
    Ok(page.into_string())
}

fn section(report: &Report) -> Result<Markup> {
    Ok(html! {
        section {
            dl { @for (label, text) in report.details() { dt { (label) } dd { (text) } } }
            ul { @for remark in table::remarks(report) { li { (remark) } } }
            (figures(&plot::sweeps(report)?))
            (figures(&plot::comparisons(report)?))
            @for table in table::tables(report) { (html_table(&table)) }
        }
    })
}

fn figures(plots: &[Plot]) -> Markup {
    html! {
        .plots {
            @for plot in plots {
                figure { figcaption { (plot.title) " " small { (plot.hint) } } (PreEscaped(&plot.svg)) }
            }
        }
    }
}

fn html_table(table: &Table) -> Markup {
    let class = |column: usize, text: &str| match text {
        HOLDS => "holds",
        MISSED => "missed",
        _ if column < table.labels => "label",
        _ => "figure",
    };
    html! {
        h2 { (table.title) }
        table {
            tr { @for (column, text) in table.headings.iter().enumerate() { th.(class(column, text)) { (text) } } }
            @for line in &table.lines {
                tr { @for (column, text) in line.iter().enumerate() { td.(class(column, text)) { (text) } } }
            }
        }
    }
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
        let page = page(&[serde_json::from_value(report).unwrap()]).unwrap();
        assert!(page.contains("stream on tcp: &lt;b&gt;&amp;") && !page.contains("<b>"), "{page}");
    }
}
