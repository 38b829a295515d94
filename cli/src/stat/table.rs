//! The tables of `urxe stat`.

use urxe_bench::columns;

/// Formats the heading and the rows as lines, omitting columns that are empty in every row.
pub fn table<const N: usize>(heading: [&str; N], rows: &[[String; N]]) -> Vec<String> {
    let used: Vec<_> = (0..N).filter(|&column| rows.iter().any(|row| !row[column].is_empty())).collect();
    let rows = rows.iter().map(|row| row.each_ref().map(|cell| if cell.is_empty() { "-" } else { cell }));
    let rows =
        [heading].into_iter().chain(rows).map(|row| Vec::from_iter(used.iter().map(|&column| row[column])));
    columns::align(rows, N).iter().map(|line| format!("  {line}")).collect()
}
