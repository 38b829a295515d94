//! The plots of a report, as SVG. The page's style sheet gives their text its colour.

use std::collections::BTreeSet;

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;

use super::case::{Case, Subject};
use super::link::Link;
use super::report::{Measurement, Report};
use super::row::{KIB, MIB, Operation, Row, size_name};
use super::sample::Sample;
use super::table::headline;

const WIDTH: u32 = 440;
const FONT: (&str, u32) = ("sans-serif", 16);
const GREY: RGBColor = RGBColor(0x88, 0x88, 0x88);

pub struct Plot {
    pub title: String,
    pub hint: &'static str,
    pub svg: String,
}

/// Plots bandwidth by message size, for each operation that was measured at three sizes or more.
pub fn sweeps(report: &Report) -> Result<Vec<Plot>> {
    let operations = [Operation::Write, Operation::Read, Operation::Send];
    operations.into_iter().filter_map(|operation| sweep(report, operation).transpose()).collect()
}

/// Plots a bar chart for each row, beside the cases that it is compared with.
pub fn comparisons(report: &Report) -> Result<Vec<Plot>> {
    let rows = report.results.chunk_by(|a, b| a.case.row == b.case.row).map(|results| results[0].case.row);
    rows.filter_map(|row| comparison(report, row).transpose()).collect()
}

/// Returns true if the links can be plotted as a curve: there are two or more, with the same rate and loss,
/// and with distinct nonzero round trips.
pub fn is_series<'a>(links: impl IntoIterator<Item = &'a Link>) -> bool {
    let mut links = Vec::from_iter(links);
    links.sort_by(|a, b| a.round_trip_ms.total_cmp(&b.round_trip_ms));
    let is_step = |[a, b]: &[&Link; 2]| {
        (a.mbit_per_s, a.loss_percent) == (b.mbit_per_s, b.loss_percent)
            && 0.0 < a.round_trip_ms
            && a.round_trip_ms < b.round_trip_ms
    };
    links.len() > 1 && links.array_windows().all(is_step)
}

/// Each case's rate against the round trip, if the links make a curve. The plot has a background and labels of its
/// own, so that it can stand alone.
pub fn round_trips(reports: &[Report]) -> Result<Option<Plot>> {
    let mut runs = Vec::from_iter(reports.iter().filter_map(|report| Some((report.link.as_ref()?, report))));
    if !is_series(runs.iter().map(|run| run.0)) {
        return Ok(None);
    }
    runs.sort_by(|a, b| a.0.round_trip_ms.total_cmp(&b.0.round_trip_ms));
    let times = Vec::from_iter(runs.iter().map(|run| run.0.round_trip_ms));
    let cases = reports.iter().flat_map(|report| &report.results).map(|result| result.case);
    let cases = BTreeSet::from_iter(cases.filter(|case| !case.row.is_latency()));
    let rate = runs[0].0.mbit_per_s;

    let svg = draw((640, 340), |area| {
        area.fill(&WHITE)?;
        let axis = (times[0] / 1.2..times[times.len() - 1] * 1.2).log_scale().with_key_points(times.clone());
        let mut chart = ChartBuilder::on(area)
            .margin(14)
            .x_label_area_size(40)
            .y_label_area_size(60)
            .build_cartesian_2d(axis, 0.0..rate * 1.02)?;
        chart
            .configure_mesh()
            .x_desc("Round trip, ms")
            .y_desc(format!("Mb/s, on a link of {rate}"))
            .x_label_formatter(&f64::to_string)
            .y_label_formatter(&f64::to_string)
            .y_labels(6)
            .label_style(FONT)
            .axis_style(GREY)
            .bold_line_style(GREY.mix(0.2))
            .light_line_style(TRANSPARENT)
            .draw()?;
        for (index, &case) in cases.iter().enumerate() {
            let points = runs.iter().filter_map(|(link, report)| {
                Some((link.round_trip_ms, 8e3 * report.median(case)?.gigabytes_per_s(case.row.size())))
            });
            // The rows of one subject share its colour, each paler than the last.
            let earlier = cases.iter().take(index).filter(|other| other.on == case.on).count();
            let style = colour(case.on).mix(0.5_f64.powi(earlier as i32)).filled().stroke_width(2);
            let label = if case.row == Row::Stream { "TCP (CUBIC)".to_owned() } else { case.to_string() };
            let line = chart.draw_series(LineSeries::new(points, style).point_size(3))?;
            line.label(label).legend(move |(x, y)| Circle::new((x + 12, y), 5, style));
        }
        Ok(chart
            .configure_series_labels()
            .position(SeriesLabelPosition::LowerLeft)
            .label_font(FONT)
            .draw()?)
    })?;
    Ok(Some(Plot { title: "Rate against round trip".to_owned(), hint: "higher is better", svg }))
}

fn sweep(report: &Report, operation: Operation) -> Result<Option<Plot>> {
    let point = |result: &Measurement| match result.case.row {
        Row::Bandwidth(traffic) if traffic.is_plain() && traffic.operation == operation => {
            Some((traffic.size, 8.0 * result.median?.gigabytes_per_s(traffic.size)))
        }
        _ => None,
    };
    let points_of = |on| report.results.iter().filter(move |result| result.case.on == on).filter_map(point);
    let subjects = [Subject::Urxe, Subject::Sockets, Subject::Baseline, Subject::Kernel, Subject::Ucx];
    let subjects = Vec::from_iter(subjects.into_iter().filter(|&on| points_of(on).count() > 2));
    let rates = || subjects.iter().flat_map(|&on| points_of(on)).map(|(_, gigabits)| gigabits);
    let Some((low, high)) = rates().reduce(f64::min).zip(rates().reduce(f64::max)) else { return Ok(None) };

    let svg = draw((WIDTH, 250), |area| {
        let sizes = (2..8 * MIB).log_scale().with_key_points(vec![2, 64, KIB, 64 * KIB, MIB, 8 * MIB]);
        let mut chart = ChartBuilder::on(area)
            .margin(14)
            .x_label_area_size(20)
            .y_label_area_size(44)
            .build_cartesian_2d(sizes, (low / 2.0..high * 2.0).log_scale())?;
        chart
            .configure_mesh()
            .x_label_formatter(&|&size| size_name(size))
            .y_label_formatter(&|&gigabits| (gigabits as f32).to_string())
            .label_style(FONT)
            .axis_style(GREY)
            .bold_line_style(GREY.mix(0.2))
            .light_line_style(TRANSPARENT)
            .draw()?;
        for &on in &subjects {
            let style = colour(on).filled().stroke_width(2);
            let line = chart.draw_series(LineSeries::new(points_of(on), style).point_size(3))?;
            line.label(on.to_string()).legend(move |(x, y)| Circle::new((x + 12, y), 5, style));
        }
        Ok(chart
            .configure_series_labels()
            .position(SeriesLabelPosition::LowerRight)
            .label_font(FONT)
            .draw()?)
    })?;
    Ok(Some(Plot { title: format!("{}-bw", operation.name()), hint: "Gb/s by bytes in a message", svg }))
}

fn comparison(report: &Report, row: Row) -> Result<Option<Plot>> {
    let ratios = || report.ratios.iter().filter(|ratio| ratio.row == row);
    let is_shown = |case: Case| case.row == row || ratios().any(|ratio| ratio.against == case);
    let shown = report.results.iter().filter(|result| is_shown(result.case));
    let mut bars = Vec::from_iter(shown.filter_map(|result| Some((result.case, result.median?))));
    if bars.len() < 2 || ratios().next().is_none() {
        return Ok(None);
    }
    bars.sort_by_key(|(case, _)| (case.row != row, case.on));
    let length = |&(case, median): &(Case, Sample)| {
        median.latency_us().unwrap_or(median.gigabytes_per_s(case.row.size()))
    };
    let longest = bars.iter().map(length).fold(0.0, f64::max);

    let svg = draw((WIDTH, 22 * bars.len() as u32), |area| {
        // The labels stand left of zero, and the figures beyond the longest bar.
        let mut chart = ChartBuilder::on(area).build_cartesian_2d(-0.9..2.1, bars.len() as f64..0.0)?;
        for (index, bar @ &(case, median)) in bars.iter().enumerate() {
            let (top, end, on) = (index as f64 + 0.1, length(bar) / longest, case.on);
            let label =
                if on == Subject::Urxe && case.row != row { case.row.to_string() } else { on.to_string() };
            chart.draw_series([Rectangle::new([(0.0, top), (end, top + 0.8)], colour(on).filled())])?;
            let texts = [(label, -0.9), (headline(case.row, median), end + 0.04)];
            chart.draw_series(texts.map(|(text, x)| Text::new(text, (x, top + 0.15), FONT)))?;
        }
        Ok(())
    })?;
    let hint = if row.is_latency() { "shorter is better" } else { "longer is better" };
    Ok(Some(Plot { title: row.to_string(), hint, svg }))
}

fn draw(
    size: (u32, u32),
    paint: impl FnOnce(&DrawingArea<SVGBackend, Shift>) -> Result<()>,
) -> Result<String> {
    let mut svg = String::new();
    let area = SVGBackend::with_string(&mut svg, size).into_drawing_area();
    paint(&area)?;
    area.present()?;
    drop(area);
    Ok(svg)
}

fn colour(subject: Subject) -> RGBColor {
    match subject {
        Subject::Urxe => RGBColor(0x00, 0x72, 0xb2),
        Subject::Sockets => RGBColor(0x56, 0xb4, 0xe9),
        Subject::Baseline => RGBColor(0xe6, 0x9f, 0x00),
        Subject::Kernel => RGBColor(0xd5, 0x5e, 0x00),
        Subject::Bare => GREY,
        Subject::Tcp => RGBColor(0x00, 0x9e, 0x73),
        Subject::Ucx => RGBColor(0xcc, 0x79, 0xa7),
    }
}
