//! Aligns the columns of a text table.

use comfy_table::{CellAlignment, Row, Table, presets};

/// Formats each row as a line. Columns after the first `labels` hold figures, and are right-aligned.
pub fn align(rows: impl IntoIterator<Item = impl Into<Row>>, labels: usize) -> Vec<String> {
    let mut table = Table::new();
    for column in table.load_style(presets::NOTHING).add_rows(rows).column_iter_mut() {
        let alignment = if column.index < labels { CellAlignment::Left } else { CellAlignment::Right };
        column.set_padding((0, 2)).set_cell_alignment(alignment);
    }
    table.lines().map(|line| line.trim_end().to_owned()).collect()
}

#[test]
fn labels_go_left_and_figures_right() {
    assert_eq!(align([["row", "µs"], ["a", "100"]], 1), ["row   µs", "a    100"]);
}
