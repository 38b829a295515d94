//! Columns that line up.

/// The heading's line and then the rows'. Columns with nothing in any row are left out.
pub fn table<const N: usize>(heading: [&str; N], rows: &[[String; N]]) -> Vec<String> {
    let widest = |column: usize| rows.iter().map(|row| row[column].len()).max().filter(|&width| width > 0);
    let columns: Vec<_> = (0..N).filter_map(|at| Some((at, widest(at)?.max(heading[at].len())))).collect();
    let line = |row: &[String; N]| {
        let cells = columns
            .iter()
            .map(|&(at, width)| format!("  {:width$}", if row[at].is_empty() { "-" } else { &row[at] }));
        cells.collect::<String>().trim_end().to_owned()
    };
    std::iter::once(&heading.map(String::from)).chain(rows).map(line).collect()
}
